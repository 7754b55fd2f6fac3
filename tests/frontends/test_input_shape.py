import random

import pytest
import torch
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._ops.shapes import shapes
from tests.support.cases import Case


@pytest.fixture
def saved(tmp_path):
    def save(*layers):
        torch.save(nn.Sequential(*layers), tmp_path / "model.pth")
        return open_checkpoint(tmp_path / "model.pth")

    return save


def lenet():
    return nn.Conv2d(1, 2, 5), nn.MaxPool2d(2), nn.Conv2d(2, 4, 5), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(100, 3)


def runs(model, shape):
    try:
        model(torch.zeros(shape))
    except RuntimeError:
        return False
    return True


GUESSES = {
    "features": (lambda: [nn.ReLU(), nn.Linear(7, 2)], (1, 7)),
    "a flattened image": (lambda: [nn.Flatten(), nn.Linear(784, 2)], (1, 1, 28, 28)),
    "a range": (lenet, (1, 1, 32, 32)),
    "any size": (lambda: [nn.Conv2d(5, 2, 3)], (1, 5, 224, 224)),
    "any channels": (lambda: [nn.MaxPool2d(2)], (1, 3, 224, 224)),
    "channels like the trial batch": (lambda: [nn.Conv1d(2, 2, 3)], (1, 2, 128)),
    "volume": (lambda: [nn.Conv3d(2, 2, 3)], (1, 2, 32, 32, 32)),
    "tokens": (lambda: [nn.Embedding(9, 4), nn.Flatten(), nn.Linear(20, 2)], (1, 5)),
    "sequence first": (lambda: [nn.Linear(3, 4), nn.GRU(4, 2)], (16, 1, 3)),
    "a multiple": (lambda: [nn.PixelUnshuffle(3), nn.Conv2d(18, 1, 1)], (1, 2, 672, 672)),
    "generator": (lambda: [nn.ConvTranspose2d(8, 2, 4), nn.ConvTranspose2d(2, 1, 4, 2, 1)], (1, 8, 1, 1)),
}


@pytest.mark.parametrize(("layers", "shape"), GUESSES.values(), ids=GUESSES)
def test_the_guess_is_the_usual_shape_and_says_that_it_is_one(saved, layers, shape):
    graph = lower_with_guess(saved(*layers()), None)
    assert graph.inputs[0].shape == shape
    assert "is a guess" in graph.notes[0]


def test_random_convolution_stacks_get_a_shape_that_torch_runs_and_the_sizes_that_it_takes(saved):
    rng = random.Random(0)
    for _ in range(25):
        channels, layers = rng.randint(1, 4), []
        for _ in range(rng.randint(1, 3)):
            layers.append(nn.Conv2d(channels, channels, rng.randint(1, 3), rng.randint(1, 2), rng.randint(0, 1)))
            layers += [nn.MaxPool2d(2, ceil_mode=rng.random() < 0.5)] * (len(layers) < 2)
        height = rng.randint(36, 60)
        width = rng.choice([height, rng.randint(36, 60)])
        features = nn.Sequential(*layers)(torch.zeros(1, channels, height, width)).numel()
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 2))
        result = shapes(saved(*model))
        assert runs(model, result.inputs[0])
        for fit in result.fits:
            for size in range(fit.smallest - 1, fit.largest + 2):
                shape = [size if (0, axis) in fit.axes else old for axis, old in enumerate(result.inputs[0])]
                assert runs(model, shape) == (fit.smallest <= size <= fit.largest), (model, shape)


@pytest.mark.parametrize("factor", [4, 5, 7, 9])
def test_sizes_that_must_be_multiples(saved, factor):
    (fit,) = shapes(saved(nn.PixelUnshuffle(factor), nn.Conv2d(factor**2, 1, 3))).fits
    assert (fit.smallest, fit.largest, fit.step) == (3 * factor, None, factor)


def test_a_range_of_sizes_never_spans_one_that_does_not_fit(saved):
    model = nn.Sequential(nn.PixelUnshuffle(2), nn.MaxPool2d(8), nn.Flatten(), nn.Linear(4, 1))
    for size in range(16, 32, 2):
        (fit,) = shapes(saved(*model), input_shapes=[(1, 1, size, size)]).fits
        assert fit.smallest <= size <= fit.largest
        assert all(runs(model, (1, 1, n, n)) for n in range(fit.smallest, fit.largest + 1, fit.step))


@pytest.mark.parametrize(
    "name",
    [
        "torch7/lenet-tanh-logsoftmax",
        "torch7/shared-siamese-towers",
        "torch7/nngraph-unet",
        "bigdl/nhwc-global-pool-weight-file-v2-4",
        "bigdl/graph-two-inputs-shared-conv-v2-4",
    ],
)
def test_other_frameworks_get_a_graph_that_takes_their_recorded_inputs(name):
    case = Case(name)
    graph = lower_with_guess(open_checkpoint(case.file), None)
    for port, array in zip(graph.inputs, case.arrays("input"), strict=True):
        assert all(isinstance(axis, str) or axis == size for axis, size in zip(port.axes, array.shape, strict=True))


def test_a_misfit_names_the_layer_and_what_would_fit(saved):
    with pytest.raises(UsageError, match=r"layer 5 \(Linear\).*\n--input-shape 1,1,32,32 would fit.*32-35"):
        lower_with_guess(saved(*lenet()), [(1, 1, 28, 28)])


def test_a_missing_batch_axis_is_named(saved):
    with pytest.raises(UsageError, match="batch axis is missing: give --input-shape 1,1,33,33"):
        lower_with_guess(saved(*lenet()), [(1, 33, 33)])


def test_a_shape_that_the_layers_take_as_one_bare_sample_gets_a_note(saved):
    graph = lower_with_guess(saved(nn.Conv2d(3, 2, 3)), [(3, 8, 8)])
    assert "--input-shape 1,3,8,8" in graph.notes[0]


def test_layers_that_nothing_fits_ask_for_a_shape(saved):
    with pytest.raises(UsageError, match=r"cannot be worked out.*--input-shape 1,3,224,224"):
        lower_with_guess(saved(nn.Linear(3, 4), nn.Linear(5, 2)), None)
