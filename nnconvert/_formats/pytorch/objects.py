"""Stands in for what a pickle would call. Known makers give plain values, Tensors or Modules; the rest give Records."""

from collections import Counter
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import TYPE_CHECKING, Any

from nnconvert._errors import UnreadableError
from nnconvert._formats.parsing.budget import Budget
from nnconvert._formats.parsing.pickle_log import LOAD_FROM_BYTES, PickleLog
from nnconvert._formats.pytorch import numpy_values, tensors
from nnconvert._formats.pytorch.modules import ModuleMaker
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.record import GlobalName, Record, StateDict
from nnconvert._model.risks import Risk, within
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage, Storage
from nnconvert._model.tensor import Tensor

if TYPE_CHECKING:
    from nnconvert._model.rates import Rates

_MOST_ARGUMENTS = 16
_DILL_TYPES = {"ObjectType": "object", "DictType": "dict", "ListType": "list", "SetType": "set", "SliceType": "slice"}
_JIT_LISTS = ("build_intlist", "build_doublelist", "build_boollist", "build_tensorlist")


class Objects:
    """The Builder for all the pickles of one file."""

    def __init__(self, source: Source, load_from_bytes: Callable[["Objects", Any], Any]) -> None:
        self.source = source
        self.budget = Budget(source.size)
        self.modules = ModuleMaker(self.budget)
        self.log = PickleLog(self.budget)
        self.unread: dict[
            Storage, str
        ] = {}  # the pickles, with their names, that a loader may run and we have no use for
        self.calls: dict[GlobalName, Callable[..., Any]] = {
            **tensors.CALLS,
            **numpy_values.CALLS,
            **self._plain_calls(),
        }
        self.calls[LOAD_FROM_BYTES] = partial(load_from_bytes, self)

    def contents(self, container: str, root: Any, writer: str) -> Contents:
        self.modules.finish()
        contents = Contents(container, root, [self.source.path], writer, references=sorted(map(str, self.log.names)))
        contents.read_rates, contents.read_risks = _read_rates, self._risks
        return contents

    def _risks(self) -> Iterator[Risk]:
        yield from self.log.risks()
        for storage, name in self.unread.items():
            from nnconvert._formats.parsing.pickle_scan import scan

            yield from within(name, scan(storage))

    def _plain_calls(self) -> dict[GlobalName, Callable[..., Any]]:
        by_name: dict[str, Callable[..., Any]] = {
            "builtins.dict": self._dict,
            "collections.OrderedDict": lambda items=(): StateDict(self._dict(items)) if items else StateDict(),
            "collections.Counter": lambda items=(): Counter(self._dict(items)),
            "collections.defaultdict": lambda *_: {},
            "builtins.list": lambda items=(): list(self._counted(items)),
            "torch.Size": lambda sizes=(): tuple(self._counted(sizes)),
            "builtins.set": lambda items=(): set(self.budget.keys(list(self._counted(items)))),
            "builtins.frozenset": lambda items=(): frozenset(self.budget.keys(list(self._counted(items)))),
            "builtins.complex": lambda real, imaginary: complex(real, imaginary),
            "builtins.bytes": self._bytes,
            "builtins.bytearray": self._bytes,
            "builtins.getattr": self._attribute,
            "_codecs.encode": self._bytes,
            "copyreg._reconstructor": self._reconstruct,
            "copyreg.__newobj__": lambda maker, *args: self._record(maker, args),
            "dill._dill._load_type": self._dill_type,
            "dill._dill._create_array": self._dill_array,
            "torch.fx.graph_module.reduce_graph_module": self.modules.graph_module,
            "torch.jit._pickle.restore_type_tag": lambda value, _: value,
            "torch.tensor._rebuild_from_type": self._subclass,
            "torch._tensor._rebuild_from_type": self._subclass,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
            **{f"torch.jit._pickle.{name}": lambda items: items for name in _JIT_LISTS},
        }
        return {GlobalName(*name.rsplit(".", 1)): call for name, call in by_name.items()}

    def name(self, module: str, name: str) -> GlobalName:
        reference = self.log.name(module, name)
        if module.endswith("joblib.numpy_pickle"):
            raise UnreadableError(
                "this is a joblib dump, which nnconvert does not read. Load it with joblib, and use numpy.savez."
            )
        return reference

    def call(self, maker: Any, args: tuple[Any, ...]) -> Any:
        if self.log.has_loader:
            self.log.handed_on(args)
        known = self.calls.get(maker) if type(maker) is GlobalName and len(args) <= _MOST_ARGUMENTS else None
        if known is not None and (args or maker not in tensors.VARIABLES) and (value := known(*args)) is not None:
            return value
        return self._record(maker, args)

    def _record(self, maker: Any, args: tuple[Any, ...]) -> Record:
        self.budget.spend(2)
        if not isinstance(maker, GlobalName | Record) or type(args) is not tuple:
            raise TypeError("a call takes a callable and a tuple")
        self.log.called(maker, args)
        return Record(maker, args)

    def build(self, target: Any, state: Any) -> Any:
        self.log.given_state(target)
        if self.log.has_loader:
            self.log.handed_on(state)
        if isinstance(target, Tensor):
            return tensors.restore_variable(target, state)
        if isinstance(target, StateDict) and isinstance(state, dict):
            target.versions = state.get("_metadata")
        if not isinstance(target, Record):
            return target
        if isinstance(target.maker, GlobalName):
            if target.maker in tensors.VARIABLES:
                return tensors.restore_variable(target, state)
            if target.maker in numpy_values.RECONSTRUCT and (array := self._array(state)) is not None:
                return array
        if module := self.modules.begin(target, state):
            return module
        target.state = state
        return target

    def leave_in_file(self, before: list[Any], start: int, length: int) -> FileStorage | None:
        if not before:
            return None
        maker = before[-1] if type(before[-1]) is GlobalName else None
        is_array_state = type(before[-1]) is bool and numpy_values.element_type(before[0])
        if is_array_state or maker == LOAD_FROM_BYTES or maker in numpy_values.FROM_BUFFER:
            return FileStorage(self.source, start, length)
        return None

    def _array(self, state: Any) -> Any:
        if len(state) != 5:  # a masked array
            return None
        _, shape, description, is_fortran, data = state
        if isinstance(data, list):  # an array of objects, which is also how numpy.save wraps a dict
            return data if shape else data[0]
        return numpy_values.array(self._bytes(data) if isinstance(data, str) else data, description, shape, is_fortran)

    def _attribute(self, owner: object = None, name: object = None, *_: Any) -> GlobalName | None:
        """Below protocol 4, this is how a pickle names a class inside another."""
        if type(owner) is GlobalName and isinstance(name, str):
            return self.name(owner.module, f"{owner.name}.{name}")
        return None

    def _dill_type(self, name: object) -> GlobalName | None:
        return self.name("builtins", _DILL_TYPES.get(name, name)) if isinstance(name, str) else None

    def _dill_array(self, maker: Any, args: tuple[Any, ...], state: Any, *_: Any) -> Any:
        return self.build(self._record(maker, args), state)

    def _subclass(self, rebuild: Any, _kind: Any, args: tuple[Any, ...], _attributes: Any) -> Any:
        self.budget.spend(1)
        return self.call(rebuild, args)

    def _reconstruct(self, maker: Any, _base: Any, content: Any) -> Record:
        """How protocols 0 and 1 make any object."""
        record = self._record(maker, ())
        if isinstance(content, dict):
            record.items = content
        elif isinstance(content, list):
            record.elements = content
        elif content is not None:
            record.args = (content,)
        return record

    def _counted(self, items: Any) -> Any:
        self.budget.spend(len(items) if isinstance(items, Sized) else 0)
        return items

    def _dict(self, items: Any = ()) -> dict[Any, Any]:
        if not items:
            return {}
        pairs = self._counted(items.items() if isinstance(items, dict) else items)
        return dict(zip(self.budget.keys([key for key, _ in pairs]), (value for _, value in pairs), strict=True))

    def _bytes(self, data: str | bytes = b"", encoding: str | None = None) -> bytes:
        """Python 3 spells bytes as Latin-1 text below protocol 3, and Python 2's strings were decoded by us."""
        if encoding is not None:
            self.log.encoded(encoding)
        if isinstance(data, bytes):
            return data
        self.budget.spend_bytes(len(data))
        return data.encode("latin-1") if encoding else data.encode("utf-8", "surrogateescape")


def _read_rates(checkpoint: Checkpoint) -> list["Rates"]:
    from nnconvert._formats.pytorch.rates import read_rates  # on use, to keep start-up short

    return read_rates(checkpoint)
