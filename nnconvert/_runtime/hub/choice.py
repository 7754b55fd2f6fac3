"""Picks the inputs that a library's model really takes, at the sizes that were typed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nnconvert._errors import UsageError
from nnconvert._model.dtype import FLOAT32, INT64
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH, InputSpec
from nnconvert._model.random_inputs import random_inputs
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.hub.calls import ModelCall
from nnconvert._runtime.hub.library_model import Interface
from nnconvert._runtime.hub.ports import mask_port
from nnconvert._runtime.stated_axes import PAST_SEQUENCE, TOTAL_SEQUENCE, axis_sizes, sized, with_total
from nnconvert._wording import listing, plural, shape_text


def first_that_runs(candidates: Iterable[Interface], typed: Sequence[InputSpec] | None) -> Interface:
    failure = None
    for candidate in candidates:
        try:
            interface = as_typed(candidate, typed or ())
            interface.call.fresh().run(random_inputs(interface.ports))
            return interface
        except UsageError as error:
            failure = error if failure is None or (isinstance(error, CodeError) and typed) else failure
    reason = failure.args[0] if failure else "the model takes none of the usual inputs."
    raise UsageError(f"{reason}\nGive each input that it needs, as in --input-shape NAME=1,16:int64.")


def as_typed(interface: Interface, typed: Sequence[InputSpec]) -> Interface:
    """A typed size holds for that axis of every input. A further argument of the model's, by name, becomes an input."""
    ports = list(interface.ports)
    if isinstance(interface.call, ModelCall):
        known = {port.name for port in ports}
        further = [s for s in typed if s.name and s.name not in known and s.name in interface.call.parameters()]
        ports += [_further_port(spec, ports, typed) for spec in further]
    stated: dict[str, int] = {}
    for spec, position in zip(typed, positions(typed, ports), strict=True):
        port = ports[position]
        if len(spec.shape) != len(port.shape):
            raise UsageError(f"{port.name} takes {shape_text(port.axes)}, and was given {shape_text(spec.shape)}.")
        axes = tuple(a if isinstance(a, str) else size for a, size in zip(port.axes, spec.shape, strict=True))
        dtype = spec.dtype if spec.dtype and "float" not in (spec.dtype.kind, port.dtype.kind) else port.dtype
        ports[position] = port._replace(shape=spec.shape, axes=axes, dtype=dtype)
        for name, size in axis_sizes([ports[position]]).items():
            if stated.setdefault(name, size) != size:
                raise UsageError(f"the inputs are given a {name} of both {stated[name]} and {size}.")
    sizes = axis_sizes(ports) | stated
    if TOTAL_SEQUENCE in stated and PAST_SEQUENCE not in stated:
        sizes[PAST_SEQUENCE] = max(stated[TOTAL_SEQUENCE] - sizes["sequence_length"], 0)
    ports = [port._replace(shape=sized(port, with_total(sizes))) for port in ports]
    call = replace(interface.call, keys=tuple(port.name for port in ports))
    return interface._replace(call=call, ports=ports, guessed=tuple(set(interface.guessed) - set(stated)))


def positions(typed: Sequence[InputSpec], ports: Sequence[Port]) -> list[int]:
    """Which port each typed input is: the one of its name, or else the one in its place."""
    names = [port.name for port in ports]
    found = [names.index(spec.name) if spec.name in names else place for place, spec in enumerate(typed)]
    if len(set(found)) < len(found) or any(position >= len(ports) for position in found):
        raise UsageError(f"the model has {plural(len(ports), 'input')}, in this order: {listing(names)}.")
    return found


def _further_port(spec: InputSpec, ports: Sequence[Port], typed: Sequence[InputSpec]) -> Port:
    """Its axes are those of the main input that have the same size."""
    name, main_axes = str(spec.name), ports[0].axes if ports else (BATCH,)
    main_shape = next((s.shape for s in typed if ports and s.name in (None, ports[0].name)), None)
    unused = list(zip(main_axes, main_shape or (ports[0].shape if ports else spec.shape), strict=False))
    axes: list[int | str] = []
    for size in spec.shape:
        like = next((pair for pair in unused if pair[1] == size and isinstance(pair[0], str)), None)
        axes.append(str(like[0]) if like else size)
        unused = [pair for pair in unused if pair is not like]
    if name.endswith("mask"):
        return mask_port(name, spec.shape, tuple(axes))
    dtype = spec.dtype or (INT64 if name.endswith("_ids") else FLOAT32)
    return Port(name, FLOAT32 if dtype.kind == "float" else dtype, spec.shape, tuple(axes), spec.index_range)
