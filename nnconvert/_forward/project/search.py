"""Tries every candidate with every set of arguments that the evidence suggests, within a budget."""

import re
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from nnconvert._forward.project.factories import Factory
from nnconvert._forward.project.project import Project
from nnconvert._forward.project.solver import Attempt, Solver
from nnconvert._forward.project.starts import Start, find_starts
from nnconvert._model.names import without_numbers, without_wrappers
from nnconvert._model.tensor import Tensor
from nnconvert._progress import Progress
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.project.stand_ins import MissingPackageError
from nnconvert._runtime.project.trial import Gap, gap_of
from nnconvert._wording import listing

SEARCH_SECONDS = 90  # of CPU time
_MOST_SOLVED = 4  # starts of one factory, where another has been solved


class OutOfTimeError(Exception):
    pass


class Search:
    def __init__(
        self,
        project: Project,
        tensors: Mapping[str, Tensor],
        typed: dict[str, Any] | list[Any],
        progress: Progress | None,
    ) -> None:
        self.project = project
        self.fits: list[Attempt] = []
        self.misses: list[Attempt] = []
        self.failures: dict[str, str] = {}  # why a candidate could not be built, by its label
        self.unbuilt: list[tuple[Start, CodeError]] = []
        self._tensors = {without_wrappers(name): tensor for name, tensor in tensors.items()}
        self._typed, self._progress = typed, progress
        self._gaps: dict[tuple[Factory, str], Gap | CodeError] = {}
        self._deadline = time.process_time() + SEARCH_SECONDS

    def run(self, factories: Iterable[Factory]) -> None:
        """Adds to `fits`. Stated values are overruled only where that could still be the best fit."""
        starts: dict[tuple[Factory, str, str], Start] = {}
        for factory in factories:
            self.check_time()
            if isinstance(self._typed, list) and len(self._typed) > len(factory.defaults):
                label, names = self.project.label(factory.path, factory.name), listing(list(factory.defaults))
                self.failures[label] = f"--args lists more values than it has named arguments: {names or 'none'}."
                continue
            typed = (
                self._typed if isinstance(self._typed, dict) else dict(zip(factory.defaults, self._typed, strict=False))
            )
            for start in find_starts(self.project, factory, typed):
                starts.setdefault((factory, key_of(start.values), str(start.unknown)), start)
        pending = sorted(starts.values(), key=lambda start: (len(start.factory.prefix), -start.rank))
        # Starts that lack values take many builds, and a fit among the others may make them needless.
        for group in ([s for s in pending if not s.unknown], [s for s in pending if s.unknown]):
            self._overrule(self._as_stated(group))
        for miss in [] if self.fits else sorted(self.misses, key=lambda miss: miss.distance)[:_MOST_SOLVED]:
            if (attempt := self.solver(miss.start).escaped(miss)).fits:
                self.fits.append(attempt)
        self._report(1, 1)

    def best_fits(self) -> list[Attempt]:
        top = max(map(_merit, self.fits), default=None)
        return [fit for fit in self.fits if _merit(fit) == top]

    def solver(self, start: Start) -> Solver:
        tensors = self.tensors_for(start.factory)
        shapes = {name: tensor.shape for name, tensor in tensors.items() if not name.endswith("num_batches_tracked")}
        return Solver(self.project, start, partial(self._measure, start.factory, tensors), shapes)

    def tensors_for(self, factory: Factory) -> dict[str, Tensor]:
        prefix = factory.prefix
        return {name.removeprefix(prefix): tensor for name, tensor in self._tensors.items() if name.startswith(prefix)}

    def _as_stated(self, starts: list[Start]) -> list[Attempt]:
        """Adds those that fit to `fits`, and gives those that other values could bring nearer."""
        unsolved = []
        for done, start in enumerate(starts):
            self._report(done, 2 * len(starts))
            if self._may_win(start, start.rank) and (attempt := self._first(start)):
                self.fits += [attempt] if attempt.fits else []
                unsolved += [attempt] if not attempt.fits or attempt.gap.spare else []
        return unsolved

    def _overrule(self, unsolved: list[Attempt]) -> None:
        tries: dict[Factory, int] = {}
        for done, attempt in enumerate(sorted(unsolved, key=lambda attempt: attempt.distance)):
            self._report(len(unsolved) + done, 2 * len(unsolved))
            start = attempt.start
            tries[start.factory] = tries.get(start.factory, 0) + 1
            own = set(map(without_numbers, attempt.gap.shapes))
            wanted = set(map(without_numbers, self.tensors_for(start.factory)))
            is_far = len(own & wanted) < (len(own | wanted) / 3 if self.fits else 1)
            is_far |= self._is_another_size(attempt)
            if self._may_win(start, start.rank_if_changed) and not is_far and tries[start.factory] <= _MOST_SOLVED:
                attempt = self.solver(start).overruled(attempt)
            (self.fits if attempt.fits else self.misses).append(attempt)

    def _is_another_size(self, attempt: Attempt) -> bool:
        """A function for a deeper or shallower model, beside one that fits on no worse evidence."""
        start, gap = attempt.start, attempt.gap
        is_other = not start.factory.is_class and len(gap.missing) + len(gap.extra) > len(gap.shapes) / 5
        return is_other and any(
            f.start.factory is not start.factory and f.rank >= start.rank_if_changed for f in self.fits
        )

    def _may_win(self, start: Start, rank: int) -> bool:
        return all((-len(start.factory.prefix), 0, rank) >= _merit(fit) for fit in self.fits)

    def _first(self, start: Start) -> Attempt | None:
        solver = self.solver(start)
        try:
            return solver.solved(solver.first(), may_overrule=False)
        except CodeError as error:
            self.unbuilt.append((start, error))
            self.failures.setdefault(self.project.label(start.factory.path, start.factory.name), str(error))
            return None

    def _measure(self, factory: Factory, tensors: Mapping[str, Tensor], values: dict[str, Any]) -> Gap:
        key = factory, key_of(values)
        if key not in self._gaps:
            self.check_time()
            self._gaps[key] = self._gap(factory, tensors, values)
            if isinstance(error := self._gaps[key], CodeError) and self._is_curable(factory, error):
                self._gaps[key] = self._gap(factory, tensors, values)
        if isinstance(gap := self._gaps[key], CodeError):
            raise gap
        return gap

    def _is_curable(self, factory: Factory, error: CodeError) -> bool:
        """A library can be kept from downloading only once it is imported, and registries are filled on demand."""
        if "RefusedError" in str(error):
            return True
        if self.fits and all(fit.start.factory.path != factory.path for fit in self.fits):
            return False  # in a large tree that is slow
        is_lookup = re.search(r"KeyError|(?i:regist)|[Uu]nknown|not found", str(error))
        return bool(is_lookup) and self.project.fill_registries()

    def _gap(self, factory: Factory, tensors: Mapping[str, Tensor], values: dict[str, Any]) -> Gap | CodeError:
        try:
            return gap_of(factory.make, values, self.project.root, tensors)
        except CodeError as error:
            return error
        except MissingPackageError as error:
            return CodeError(str(error))

    def check_time(self) -> None:
        if time.process_time() > self._deadline:
            raise OutOfTimeError

    def _report(self, done: int, total: int) -> None:
        if self._progress:
            self._progress(done, total)


def key_of(value: Any) -> str:
    """Equal for equal arguments."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{key!r}:{key_of(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(key_of, value)) + "]"
    return repr(value) if isinstance(value, int | float | str | None) else f"#{id(value)}"


def _merit(fit: Attempt) -> tuple[int, int, int]:
    """The outermost class, then the one that uses most of the file, then the best evidence."""
    return -len(fit.start.factory.prefix), -len(fit.gap.spare), fit.rank
