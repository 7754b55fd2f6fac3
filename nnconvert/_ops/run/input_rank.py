"""Whether an input is a sample or a batch, where the model's layers take more than one rank."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._forward.sample_inputs import Inputs
from nnconvert._forward.samples import stored_tensors, takes
from nnconvert._model.tensor import Shape
from nnconvert._ops.run.runner import BatchRunner

Load = Callable[[Sequence[Shape] | None], BatchRunner]


def runner_for_inputs(inputs: Inputs, load: Load, typed: list[Shape] | None, batch_size: int) -> BatchRunner:
    """The model at the shapes that were typed, or that suit the first input. Images are then made to fit it."""
    first = inputs.all[0]
    if typed:
        runner = load(typed)
    elif inputs.images and isinstance(first, Path) and inputs.is_image(first):
        runner = runner_for_images(load, partial(inputs.images.shape_of, first))
    else:
        runner = runner_for(load, [tensor.shape for tensor in (stored_tensors(first) or {}).values()], batch_size)
    if inputs.images:
        inputs.images.fit(runner.ports, typed[0] if typed else None, runner.can_export_again)
    return runner


def runner_for(load: Load, given: Sequence[Shape], batch_size: int) -> BatchRunner:
    """At the shapes that the layers suggest, unless those of the first input, `given`, show better ones."""
    try:
        guessed = load(None)
    except (UsageError, UnsupportedError):
        if given and (found := _best(load, [_first_batch(given, batch_size), _one_sample(given)])):
            return found
        raise
    if not given or not guessed.can_export_again or takes(guessed.ports, given):
        return guessed
    readings = [_first_batch(given, batch_size), _one_sample(given)]
    found = _best(load, readings[::-1] if len(given[0]) < len(guessed.ports[0].axes) else readings)
    # A model that reshapes across its batch axis takes a whole batch for a sample, too.
    return found if found and (found.keeps_batch[0] or len(found.ports[0].axes) == len(given[0])) else guessed


def runner_for_images(load: Load, shape: Callable[[], Shape]) -> BatchRunner:
    """At the shape that the model suggests, or else at the `shape` of an image.

    An image can be resized, so its own size is no reason to export again.
    """
    try:
        return load(None)
    except (UsageError, UnsupportedError):
        if found := _best(load, [[shape()]]):
            return found
        raise


def _best(load: Load, readings: Sequence[Sequence[Shape]]) -> BatchRunner | None:
    """The first at which the model keeps its samples apart, or else the nearest to that."""
    found = []
    for shapes in readings:
        with suppress(UsageError, UnsupportedError):
            found.append(load(shapes))
            if all(found[-1].keeps_batch):
                break
    return max(found, key=lambda runner: runner.keeps_batch, default=None)


def _one_sample(shapes: Sequence[Shape]) -> list[Shape]:
    return [(1, *shape) for shape in shapes]


def _first_batch(shapes: Sequence[Shape], size: int) -> list[Shape]:
    return [(min(s[0], size), *s[1:]) if s and s[:1] == shapes[0][:1] else s for s in shapes]
