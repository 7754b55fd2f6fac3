"""Changes a start's arguments, one at a time, until the model has the checkpoint's names and shapes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from nnconvert._forward.project.factories import REQUIRED
from nnconvert._forward.project.guesses import alternatives, extrapolations, first_guesses, same
from nnconvert._forward.project.project import Project
from nnconvert._forward.project.starts import Start
from nnconvert._model.names import without_numbers
from nnconvert._model.tensor import Shape
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.project.stand_ins import MissingSettingError
from nnconvert._runtime.project.trial import Fields, Gap

Knob = tuple[Any, ...]  # an argument's name, then the keys and indices that lead to one value inside it
_MOST_REPAIRS = 60
_MOST_STEPS = 40
_MOST_KNOBS = 60
_MOST_BLOCKS = 48
_STEPS = (1, -1, 2, -2)
_FETCHES = re.compile(r"pretrain|download|^weights$")


@dataclass(eq=False)
class Attempt:
    start: Start
    values: dict[str, Any]
    gap: Gap
    distance: tuple[int, int]  # what keeps it from fitting, and the tensors that it leaves
    invented: frozenset[Knob] = frozenset()  # nothing states them
    changed: frozenset[Knob] = frozenset()  # by the solver
    sources: dict[Knob, str] = field(default_factory=dict)  # of the settings that were filled in

    @property
    def fits(self) -> bool:
        return self.distance[0] == 0

    @property
    def overrules(self) -> bool:
        return any(not _is_inside(knob, self.invented) for knob in self.changed)

    @property
    def rank(self) -> int:
        return self.start.rank_if_changed if self.overrules else self.start.rank


class Solver:
    """`measure` builds the model for some arguments, or raises CodeError. `wanted` are the checkpoint's shapes."""

    def __init__(
        self, project: Project, start: Start, measure: Callable[[dict[str, Any]], Gap], wanted: Mapping[str, Shape]
    ) -> None:
        self._project, self._start, self._measure, self._wanted = project, start, measure, wanted
        self._factory = start.factory
        self._wanted_sizes = _sizes(wanted)

    def first(self) -> Attempt:
        """The start as it is, with what it lacks made up until it builds. Raises the first error if it never does."""
        values = dict(self._start.values)
        sources: dict[Knob, str] = {}
        guesses: dict[Knob, list[Any]] = {}
        for name in self._start.unknown:
            default = self._factory.defaults.get(name, REQUIRED)
            guesses[name,] = [*([] if default is REQUIRED else [default]), *self._guesses(name, len(guesses))]
            values[name] = guesses[name,][0]
        pending = [values]
        errors: list[CodeError] = []
        for _ in range(_MOST_REPAIRS):
            values = pending.pop(0)
            try:
                gap = self._measure(values)
                stated = self._factory.defaults | self._start.values
                fetches = [name for name in values if _FETCHES.search(name) and (name,) not in guesses]
                sources |= {(name,): "the need not to fetch" for name in fetches if values[name] is not stated[name]}
                return Attempt(self._start, values, gap, self._distance(gap), frozenset(guesses), sources=sources)
            except CodeError as error:
                if isinstance(lack := error.__cause__, MissingSettingError) and lack.path[0] in self._factory.defaults:
                    pending = [self._set(values, lack.path, self._setting(lack.path, guesses, sources))]
                elif _place_of(error) not in map(_place_of, errors):  # it got further
                    errors.append(error)
                    pending = [*self._repairs(values, guesses), *pending]
                if not pending:
                    break
        raise errors[0] if errors else CodeError("it reads too many settings that nothing gives")

    def solved(self, attempt: Attempt, may_overrule: bool, frozen: Collection[Knob] = ()) -> Attempt:
        """The nearest that it gets. Stated values are kept unless it `may_overrule` them."""
        inert: set[Knob] = set()
        for _ in range(_MOST_STEPS):
            knobs = [
                k for k in self.knobs(attempt) if k not in frozen and (may_overrule or _is_inside(k, attempt.invented))
            ]
            before = attempt
            for knob in knobs:
                if attempt.distance == (0, 0) or (attempt.fits and not attempt.gap.spare):
                    return attempt
                if knob not in inert:
                    attempt = self._turned(attempt, knob, inert)
            if attempt is before:
                break
            if attempt.gap.shapes.keys() != before.gap.shapes.keys():
                inert.clear()
        return attempt

    def overruled(self, attempt: Attempt, frozen: Collection[Knob] = ()) -> Attempt:
        """A factor or a list's length moves many tensors at once, and may lead astray. Then it is left alone."""
        result = self.solved(attempt, True, frozen)
        coarse = [
            knob for knob in self.knobs(attempt) if isinstance(self.value_of(attempt, knob), float | list | tuple)
        ]
        if result.fits or not result.changed.intersection(coarse):
            return result
        return self.solved(attempt, True, [*frozen, *coarse])

    def escaped(self, stuck: Attempt) -> Attempt:
        """Where no single change helps, as when a block sits in the wrong stage: adds or drops one, and solves anew."""
        for knob in self.knobs(stuck) if not stuck.fits and len(stuck.gap.shapes) > 2 * len(stuck.gap.missing) else ():
            value = self.value_of(stuck, knob)
            if type(value) is int and value <= _MOST_BLOCKS:
                for other in filter(
                    None, (self._tried(stuck, knob, value + step) for step in _STEPS if value + step > 0)
                ):
                    if other.gap.shapes.keys() != stuck.gap.shapes.keys():
                        other = self.overruled(other, [knob])
                        if other.distance < stuck.distance:
                            return self.escaped(self.solved(other, True))
        small = stuck  # made-up sizes that are added up may each be too large for the sum
        for knob in stuck.invented if not stuck.fits else ():
            with suppress(LookupError, TypeError):
                small = (type(self.value_of(small, knob)) is int and self._tried(small, knob, 1)) or small
        return small if small is not stuck and (small := self.solved(small, False)).fits else stuck

    def rivals(self, fit: Attempt) -> Iterator[Attempt]:
        """Other fits that differ in a value which only the tensors vouch for."""
        for knob in self.knobs(fit):
            if _is_inside(knob, fit.invented | fit.changed):
                options = [*self._alternatives(fit, knob)]
                with suppress(LookupError, TypeError):
                    options.insert(0, _at(self._factory.defaults | self._start.values, knob))
                tried = [t for option in options if option is not REQUIRED and (t := self._tried(fit, knob, option))]
                fitting = [other for other in tried if other.distance <= fit.distance]
                yield from fitting if isinstance(self.value_of(fit, knob), str) else fitting[:1] + fitting[1:][-1:]
                if not fitting:  # another argument may make up for it, as the width of a head does for their count
                    for other in [*tried[:2], *sorted(tried[2:], key=lambda other: other.distance)[:2]]:
                        if (other := self.solved(other, fit.overrules, frozen=[knob])).distance <= fit.distance:
                            yield other
                            break

    def overruled_values(self, fit: Attempt) -> set[Knob]:
        """The stated values and defaults that it does not keep."""
        found = {knob for knob in fit.changed if not _is_inside(knob, fit.invented)}
        for knob in list(found):
            with suppress(LookupError, TypeError):
                if same(self.value_of(fit, knob), _at(self._factory.defaults | self._start.values, knob)):
                    found.remove(knob)
        return found

    def is_confirmed(self, fit: Attempt, knob: Knob) -> bool:
        """No other value that was tried fits the tensors as well."""
        tried = (self._tried(fit, knob, option) for option in self._alternatives(fit, knob)[:3])
        results = [other for other in tried if other]
        return bool(results) and all(other.distance > fit.distance for other in results)

    def knobs(self, attempt: Attempt) -> list[Knob]:
        """Made-up ones first. What the user typed is not among them."""
        known = {
            name: value for name, value in (self._factory.defaults | attempt.values).items() if value is not REQUIRED
        }
        found = [knob for knob in self._knobs_in(known, ()) if not _is_typed(knob, self._start.typed)]
        return sorted(found, key=lambda knob: not _is_inside(knob, attempt.invented))[:_MOST_KNOBS]

    def value_of(self, attempt: Attempt, knob: Knob) -> Any:
        return _at(self._factory.defaults | attempt.values, knob)

    def _knobs_in(self, holder: Any, path: Knob) -> Iterator[Knob]:
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            is_unread = bool(path) and isinstance(key, str) and key not in self._project.importer.words
            if is_unread or _FETCHES.search(str(key)):
                continue
            if not isinstance(value, dict):
                yield (*path, key)
            if isinstance(value, dict) or (isinstance(value, list | tuple) and len(value) <= 8):
                yield from self._knobs_in(value, (*path, key))

    def _turned(self, attempt: Attempt, knob: Knob, inert: set[Knob]) -> Attempt:
        """With the best value found for one knob. One that changes no tensor is added to `inert`."""
        try:
            value = self.value_of(attempt, knob)
        except (LookupError, TypeError):  # its list has been shortened
            return attempt
        options = self._alternatives(attempt, knob)
        is_number = type(value) in (int, float)
        tried = []
        for option in options:
            if other := self._tried(attempt, knob, option):
                tried.append(other)
                if (
                    is_number
                    and type(option) is type(value)
                    and (other.gap.shapes != attempt.gap.shapes or len(tried) > 2)
                ):
                    break
        if (
            tried
            and all(other.gap.shapes == attempt.gap.shapes for other in tried)
            and not isinstance(value, list | tuple)
        ):
            inert.add(knob)
            return attempt
        for option in self._suggested(attempt, knob, value, tried[-1] if tried and is_number else None):
            if other := self._tried(attempt, knob, option):
                tried.append(other)
                if other.distance == (0, 0):
                    break
        return min([attempt, *tried], key=lambda other: other.distance)

    def _suggested(self, attempt: Attempt, knob: Knob, value: Any, probe: Attempt | None) -> list[Any]:
        """Values that the wrong sizes point to."""
        have, want = _sizes(attempt.gap.shapes), self._wanted_sizes
        kernels = [
            self._wanted[name][2:]
            for name in sorted(attempt.gap.reshaped)
            if self._wanted[name][2:] != attempt.gap.shapes[name][2:]
        ]
        if probe is None:
            widths = [want[key] for key in have if isinstance(key[1], int) and want.get(key, have[key]) != have[key]]
            return list(dict.fromkeys(kernels if isinstance(value, list | tuple) else widths if value is None else []))[
                :2
            ]
        probed = _sizes(probe.gap.shapes)
        triples = Counter(
            (have.get(key, 0), probed.get(key, 0), want[key]) for key in want if key in have or key in probed
        )
        moved = [triple for triple, _ in triples.most_common() if triple[1] != triple[0] != triple[2]]
        numbers = extrapolations(value, self.value_of(probe, knob), moved[:3])[:8]
        if moved and isinstance(value, int):
            numbers += [value - 1, value + 1] if probe.gap.shapes.keys() != attempt.gap.shapes.keys() else [moved[0][2]]
            return [*numbers, *[kernel for kernel in kernels[:1] if len(set(kernel)) > 1]]
        return numbers

    def _tried(self, attempt: Attempt, knob: Knob, value: Any) -> Attempt | None:
        if same(value, self.value_of(attempt, knob)):
            return None
        values = self._set(attempt.values, knob, value)
        try:
            gap = self._measure(values)
        except CodeError:
            return None
        return replace(attempt, values=values, gap=gap, distance=self._distance(gap), changed=attempt.changed | {knob})

    def _distance(self, gap: Gap) -> tuple[int, int]:
        """A tensor that is absent counts for more than all the sizes of one that is there."""
        sizes = sum(
            sum(a != b for a, b in zip(gap.shapes[name], self._wanted[name], strict=False)) or 1
            for name in gap.reshaped
        )
        return 5 * (len(gap.missing) + len(gap.extra)) + sizes, len(gap.spare)

    def _alternatives(self, attempt: Attempt, knob: Knob) -> list[Any]:
        return alternatives(self._project, self._factory, _name_of(knob), self.value_of(attempt, knob))

    def _guesses(self, name: str, serial: int) -> list[Any]:
        return first_guesses(self._project, self._factory, name, serial)

    def _setting(self, knob: Knob, guesses: dict[Knob, list[Any]], sources: dict[Knob, str]) -> Any:
        """A value for a setting that the code reads and the start lacks."""
        for evidence in filter(None, (self._project.stored, self._start.evidence, *self._project.parsers)):
            with suppress(KeyError):
                value, sources[knob] = evidence.lookup(knob[-1]), evidence.source
                return value
        guesses[knob] = self._guesses(str(knob[-1]), len(guesses))
        if self._factory.settings_read_from(str(knob[-1])):
            guesses[knob].insert(0, {})
        return guesses[knob][0]

    def _repairs(self, values: dict[str, Any], guesses: Mapping[Knob, list[Any]]) -> Iterator[dict[str, Any]]:
        for name, value in (self._factory.defaults | values).items():
            if _FETCHES.search(name) and isinstance(value, bool | str) and value and name not in self._start.typed:
                yield values | {name: False if value is True else None}
        for position in range(1, max(map(len, guesses.values()), default=0)):
            for knob, options in guesses.items():
                with suppress(LookupError, TypeError):
                    if not isinstance(_at(values, knob), dict):
                        yield self._set(values, knob, options[position])

    def _set(self, values: dict[str, Any], knob: Knob, value: Any) -> dict[str, Any]:
        name = knob[0]
        return values | {name: _with(values.get(name, self._factory.defaults.get(name)), knob[1:], value)}


def _sizes(shapes: Mapping[str, Shape]) -> dict[tuple[str, int | str], int]:
    """Every axis of every tensor, and how many tensors each part and each kind of layer has."""
    sizes: dict[tuple[str, int | str], int] = {
        (name, axis): n for name, shape in shapes.items() for axis, n in enumerate(shape)
    }
    sizes |= Counter((name.partition(".")[0], "part") for name in shapes)
    sizes |= Counter((without_numbers(name), "kind") for name in shapes)
    return sizes


def _at(holder: Any, knob: Knob) -> Any:
    for step in knob:
        holder = holder[step]
    return holder


def _with(holder: Any, knob: Knob, value: Any) -> Any:
    """A copy of `holder` with `value` at `knob`."""
    if not knob:
        return value
    if isinstance(holder, dict):
        entries = holder | {knob[0]: _with(holder.get(knob[0]), knob[1:], value)}
        return Fields(holder.template, entries) if isinstance(holder, Fields) else entries
    items = [_with(item, knob[1:], value) if index == knob[0] else item for index, item in enumerate(holder)]
    return items if isinstance(holder, list) else tuple(items)


def _name_of(knob: Knob) -> str:
    return next(step for step in reversed(knob) if isinstance(step, str))


def _is_inside(knob: Knob, others: frozenset[Knob]) -> bool:
    return any(knob[:length] in others for length in range(1, len(knob) + 1))


def _is_typed(knob: Knob, typed: Any) -> bool:
    for step in knob:
        if not isinstance(typed, Mapping):
            return True
        if step not in typed:
            return False
        typed = typed[step]
    return True


def _place_of(error: CodeError) -> str:
    return str(error).rpartition(" (")[2]
