"""PyTorch's optimizer groups and frozen parameters. A group numbers its parameters, so names have to be proved."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._model.names import without_wrappers
from nnconvert._model.rates import Group, Rates, Table, number, tables_in
from nnconvert._model.tensor import Shape, Tensor, find_ties
from nnconvert._model.traverse import members
from nnconvert._wording import plural


def read_rates(checkpoint: Checkpoint) -> list[Rates]:
    tables = tables_in(checkpoint.contents.root) | tables_in(checkpoint.contents.training_state)
    optimizers = {key: table for key, table in tables.items() if members(table.get("param_groups"))}
    return [*_optimizer_rates(checkpoint, optimizers), *_frozen_rates(checkpoint)]


def _optimizer_rates(checkpoint: Checkpoint, optimizers: dict[str, Table]) -> Iterator[Rates]:
    """`optimizers` are state dicts or pickled optimizers, by key. Rates are compared within each, never between."""
    ties = find_ties(checkpoint.tensors)
    first_names = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in ties}
    by_place = {tensor.place: name for name, tensor in first_names.items()}
    by_plain_name = {without_wrappers(join(checkpoint.part or "", name)): name for name in checkpoint.tensors}
    for key, optimizer in optimizers.items():
        tables = [members(group) for group in members(optimizer["param_groups"]).values()]
        names = [_stated_names(table, by_place) for table in tables]
        if None in names and len(optimizers) == 1 and not _has_twin(checkpoint, key):
            trained = (name for name, tensor in first_names.items() if tensor.requires_grad is not False)
            shapes = {name: first_names[name].shape for name in trained if _may_be_trained(checkpoint, name)}
            proved = _names_by_shape(tables, members(optimizer.get("state")), shapes)
            names = [stated or inferred for stated, inferred in zip(names, proved, strict=True)]
        groups = [
            Group(key, number(table.get("lr")), number(table.get("weight_decay")), len(_parameters(table)), named)
            for table, named in zip(tables, names, strict=True)
        ]
        yield _rates(groups, _learning_rates(tables), by_plain_name)


def _frozen_rates(checkpoint: Checkpoint) -> Iterator[Rates]:
    """Only a tensor that was saved as a parameter knows whether it is frozen. That alone sets no learning rate."""
    known = {
        name: tensor.requires_grad
        for name, tensor in checkpoint.tensors.items()
        if tensor.requires_grad is not None and _may_be_trained(checkpoint, name)
    }
    if frozen := [name for name, is_trained in known.items() if not is_trained]:
        reason = f"{len(frozen):,} of {plural(len(known), 'parameter')} frozen"
        yield Rates(False, reason, tensors=dict.fromkeys(frozen, 0.0))


def _has_twin(checkpoint: Checkpoint, optimizer: str) -> bool:
    """The optimizer may train another model of the same shapes, as may one of several optimizers."""
    twins = (key for key, count in checkpoint.others.items() if count == len(checkpoint.tensors))
    return any("ema" not in key.lower() and not f"{optimizer}.".startswith(f"{key}.") for key in twins)


def _rates(groups: list[Group], rates: list[float | None], by_plain_name: dict[str, str]) -> Rates:
    distinct = {rate for group, rate in zip(groups, rates, strict=True) if group.size and rate is not None}
    fastest = max(distinct, default=0)
    scales = {
        by_plain_name[plain]: float(f"{rate / fastest:.12g}")  # 0.01 over 0.1 is to be 0.1
        for group, rate in zip(groups, rates, strict=True)
        if rate is not None and fastest
        for plain in map(without_wrappers, group.names or ())
        if plain in by_plain_name
    }
    reason = f"{plural(len(groups), 'optimizer group')} with {plural(len(distinct), 'learning rate')}"
    return Rates(len(distinct) > 1, reason, groups, scales)


def _learning_rates(tables: list[Table]) -> list[float | None]:
    """A schedule that has run down to zero leaves the ratios in `initial_lr` alone."""
    rates = [number(table.get("lr")) for table in tables]
    return rates if any(rates) else [number(table.get("initial_lr", table.get("lr"))) for table in tables]


def _parameters(table: Table) -> list[Any]:
    return list(members(table.get("params")).values())


def _stated_names(table: Table, by_place: dict[Any, str]) -> list[str] | None:
    """Names that the group gives, or those of the very tensors that it holds."""
    stated = list(members(table.get("param_names")).values()) or _parameters(table)
    names = [by_place.get(item.place) if isinstance(item, Tensor) else item for item in stated]
    return list(map(str, names)) if all(isinstance(name, str) for name in names) else None


def _names_by_shape(tables: list[Table], state: Table, shapes: dict[str, Shape]) -> list[list[str] | None]:
    """Momentum has its parameter's shape. That names a group which holds all the tensors of each of its shapes."""
    wanted = [[_state_shape(state, parameter) for parameter in _parameters(table)] for table in tables]
    if Counter(shape for group in wanted for shape in group) != Counter(shapes.values()):
        return [None] * len(tables)
    names: dict[Shape | None, list[str]] = defaultdict(list)
    for name, shape in shapes.items():
        names[shape].append(name)
    positions = {name: position for position, name in enumerate(shapes)}

    def prove(group: list[Shape | None]) -> list[str] | None:
        counts = Counter(group)
        if any(count != len(names[shape]) for shape, count in counts.items()):
            return None
        remaining = {shape: iter(names[shape]) for shape in counts}
        found = [next(remaining[shape]) for shape in group]
        # Tensors of one shape can only be told apart by their order.
        return found if len(counts) == len(group) or found == sorted(found, key=positions.__getitem__) else None

    return [prove(group) for group in wanted]


def _state_shape(state: Table, parameter: object) -> Shape | None:
    entries = members(state.get(parameter)) if isinstance(parameter, int) else {}
    shapes = {value.shape for name, value in entries.items() if isinstance(value, Tensor) and name != "step"}
    shapes = shapes - {()} or shapes  # NAdam and ASGD keep further single numbers
    return shapes.pop() if len(shapes) == 1 else None


def _may_be_trained(checkpoint: Checkpoint, name: str) -> bool:
    return name not in checkpoint.buffer_names and checkpoint.tensors[name].dtype.kind in ("float", "complex")
