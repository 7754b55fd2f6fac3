"""In-place layers: one changes what every holder of its input, or of a view of it, reads from then on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nnconvert import _limits
from nnconvert._layers import layout
from nnconvert._layers.builder import Builder
from nnconvert._layers.errors import label
from nnconvert._layers.value import Data, Value

Read = Callable[[Value], Value]
Write = Callable[[Value, Value], Value]


@dataclass
class _View:
    base: Value
    read: Read
    write: Write | None
    read_from: Value  # what the base held when the view's latest value was taken


class Memory:
    """A value stands for the memory that it first filled. `Walk.run` gives each module what that memory holds now."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._first: dict[Value, Value] = {}
        self._latest: dict[Value, Value] = {}
        self._views: dict[Value, _View] = {}
        self._given_up: dict[Value, str] = {}  # with the layer that gave each
        self._steps = 0

    def current(self, data: Data, depth: int = 0) -> Data:
        """A container calls this on values that it held while other modules ran, before it computes with them."""
        self._steps += 1
        _limits.PATHS.check(self._steps)
        _limits.TREE_DEPTH.check(depth)
        if not isinstance(data, Value):
            return tuple(self.current(item, depth + 1) for item in data)
        if giver := self._given_up.get(data):
            raise self._b.unsupported(f"it needs an earlier result of {giver}, one instance that has run again since")
        return self._now(data)

    def overwrite(self, x: Value, result: Value) -> Value:
        """Says that `result` was computed into the memory of `x`, and returns it."""
        if result is x:
            return result
        owner, content = self._owner(x), result
        while view := self._views.get(owner):
            if view.write is None:
                raise self._b.unsupported("it works in place on a view whose elements share memory")
            self._hold(owner, content)
            owner, content = view.base, view.write(self._now(view.base), content)
            view.read_from = content
        self._hold(owner, content)
        return result

    def give_up(self, earlier: Value, later: Value) -> None:
        """The running module gives `later` in place of `earlier`. In other memory, that leaves `earlier` in doubt."""
        owner = self._owner(earlier)
        if owner is not self._owner(later):
            self._given_up[earlier] = label(*self._b.place)
            if self._latest.get(owner) is earlier:  # other holders of that memory may still read it
                self._hold(owner, replace(earlier))

    def is_shared(self, x: Value, y: Value) -> bool:
        return self._chain(x)[-1] is self._chain(y)[-1]

    def view(self, x: Value, read: Read, write: Write | None = None) -> Value:
        """`read(x)`, sharing the memory of `x`. `write(whole, part)` gives the whole with the view's part replaced."""
        result = read(x)
        if result is not x:
            self._views[result] = _View(self._owner(x), read, write, x)
        return result

    def reshaped(self, x: Value, result: Value) -> Value:
        """Says that `result` is a view of all of `x`, in the same order, and returns it."""
        b = self._b
        return self.view(
            x,
            lambda whole: result if whole is x else layout.reshape(b, whole, result.shape),
            lambda _, part: layout.reshape(b, part, x.shape),
        )

    def selected(self, x: Value, axis: int, index: int) -> Value:
        """`layout.select`, as a view. Both numbers count from 0."""
        b = self._b

        def write(whole: Value, part: Value) -> Value:
            (count,) = b.pin(whole.shape[axis])
            before = [layout.narrow(b, whole, axis, 0, index)] if index else []
            after = [layout.crop(b, whole, axis, index + 1, 0)] if index + 1 < count else []
            return layout.concat(b, [*before, layout.unsqueeze(b, part, axis), *after], axis)

        return self.view(x, lambda whole: layout.select(b, whole, axis, index), write)

    def _hold(self, owner: Value, content: Value) -> None:
        self._latest[owner] = content
        self._first.setdefault(content, owner)

    def _owner(self, x: Value) -> Value:
        return self._first.get(x, x)

    def _chain(self, x: Value) -> list[Value]:
        """The buffers behind `x`: its owner, then what each is a view of."""
        chain = [self._owner(x)]
        while view := self._views.get(chain[-1]):
            _limits.TREE_DEPTH.check(len(chain))
            chain.append(view.base)
        return chain

    def _now(self, x: Value) -> Value:
        chain = self._chain(x)
        content = self._latest.get(chain[-1], chain[-1])
        for owner in reversed(chain[:-1]):
            view = self._views[owner]
            if view.read_from is not content:
                view.read_from = content
                self._hold(owner, view.read(content))
            content = self._latest.get(owner, owner)
        return content
