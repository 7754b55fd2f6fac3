"""What cannot be lowered beyond doubt gets an error that names the layer."""

import random
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from torch import nn

from nnconvert import _limits
from nnconvert._errors import NnconvertError, UnreadableError, UnsupportedError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.lower import exportable_parts, lower
from nnconvert._layers.errors import NeedsCodeError, ShapeError, Wanted
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.tensor import Tensor
from tests.support.lowering import lowered
from tests.support.random_models import random_model

pytestmark = pytest.mark.filterwarnings("ignore")


class ReLU(nn.ReLU):
    pass


class Block(nn.Sequential):
    pass


def halve(*arguments):
    return arguments[-1] / 2


def changed(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def from_release_1_4(layer):
    for name in ("_non_persistent_buffers_set", "_reversed_padding_repeated_twice"):
        vars(layer).pop(name, None)
    return layer


def hooked(layer, register):
    getattr(layer, register)(halve)
    return layer


@pytest.mark.parametrize(
    ("layer", "name", "words"),
    [
        (ReLU(), "1", "test_pytorch_refusals.ReLU"),
        (Block(nn.ReLU()), "1", "Block"),
        (hooked(nn.ReLU(), "register_forward_hook"), "1", "forward hook"),
        (hooked(nn.Sequential(nn.ReLU()), "register_forward_pre_hook"), "1", "pre-hook"),
        (changed(nn.Identity(), forward=torch.abs), "1", "`forward`"),
        (changed(nn.Conv1d(1, 1, 1), _conv_forward=halve), "1", "`_conv_forward`"),
        (changed(nn.DataParallel(nn.ReLU()), forward=halve), "1", "`forward`"),
        (nn.TransformerEncoderLayer(2, 1, 2, activation=torch.tanh), "1", "`activation`"),
        (
            nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 2, activation=ReLU()), 1, None, False),
            "1.layers.0.activation",
            "ReLU",
        ),
        (nn.FractionalMaxPool2d(2, 1), "1", "random"),
        (nn.MultiheadAttention(2, 1), "1", "several inputs"),
        (nn.ModuleList([nn.ReLU()]), "1", "no forward pass"),
        (nn.LazyLinear(2), "1", "before its first run"),
    ],
)
def test_code_that_the_file_lacks_is_refused_whatever_the_shape(tmp_path, layer, name, words):
    with pytest.raises(NeedsCodeError, match=words) as caught:
        lowered(tmp_path, nn.Sequential(nn.Linear(3, 2), layer), (5,))
    assert caught.value.name == name


def test_a_state_dict_needs_code(tmp_path):
    with pytest.raises(NeedsCodeError, match="weights only"):
        lowered(tmp_path, nn.Linear(3, 2).state_dict(), (1, 3))


def test_the_largest_parts_that_would_export_are_listed(tmp_path):
    torch.save(Block(nn.Sequential(nn.Linear(1, 1), nn.ReLU()), nn.Sequential(ReLU(), nn.Tanh())), tmp_path / "m.pth")
    assert exportable_parts(open_checkpoint(tmp_path / "m.pth").module) == ["0", "1.1"]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (changed(nn.Conv2d(2, 2, 1), padding_mode="mirror"), "padding_mode is 'mirror'"),
        (changed(nn.Conv2d(2, 2, 1), kernel_size=(3, 3)), r"weight is \[2, 2, 1, 1\]"),
        (changed(nn.MaxPool2d(2), stride=0), "stride is 0"),
        (changed(nn.GELU(), approximate="sigmoid"), "approximate is 'sigmoid'"),
        (nn.Linear(4, 4, device="meta"), "without values"),
        (nn.Linear(4, 4, dtype=torch.complex64), "complex64"),
        (nn.Sequential(nn.ReLU(), nn.Embedding(3, 3)), "needs indices"),
        (nn.Sequential(nn.MaxPool2d(1, return_indices=True), nn.ReLU()), "several results"),
        (from_release_1_4(nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular")), "circular padding of 1"),
        (from_release_1_4(nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")), "no such padding_mode"),
        (from_release_1_4(nn.MaxPool2d(1, 2, ceil_mode=True)), "starts past the input"),
    ],
)
def test_an_odd_setting_is_named(tmp_path, layer, words):
    with pytest.raises(UnsupportedError, match=f"layer 0.*{words}"):
        lowered(tmp_path, nn.Sequential(layer), (1, 2, 4, 4))


def test_an_unknown_plain_attribute_gets_a_note(tmp_path):
    (note,) = lowered(
        tmp_path, nn.Sequential(changed(nn.ReLU(), leak=0.1, _dtype=torch.half, _device=torch.device("cpu"))), (1, 2)
    ).notes
    assert "layer 0 (ReLU)" in note and "leak" in note


@pytest.mark.parametrize(
    ("shape", "layer", "wanted"),
    [
        ((5, 5), "0", Wanted(ranks=(4, 3))),
        ((1, 2, 5, 5), "0", Wanted(axis=1, size=3, found=2, input_axes=((0, 1),))),
        ((1, 3, 5, 2), "0", Wanted(axis=3, found=2, too_small=True)),
        ((1, 3, 6, 5), "2", Wanted(axis=1, size=18, found=24, input_axes=((0, 2), (0, 3)))),
    ],
)
def test_a_shape_that_does_not_fit_says_what_was_wanted(tmp_path, shape, layer, wanted):
    with pytest.raises(ShapeError) as caught:
        lowered(tmp_path, nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(18, 1)), shape)
    assert (caught.value.layer, caught.value.wanted) == (layer, wanted)


def test_shared_modules_cannot_spell_a_huge_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "GRAPH_NODES", _limits.GRAPH_NODES._replace(most=500))
    model = nn.Tanh()
    for _ in range(10):
        model = nn.Sequential(model, model)
    with pytest.raises(UnreadableError, match="too many layers"):
        lowered(tmp_path, model, (1,))


ODD_VALUES = [
    *(
        None,
        0,
        -1,
        2,
        3,
        2**31 - 1,
        2**70,
        10**400,
        0.5,
        -0.0,
        1e300,
        float("inf"),
        float("nan"),
        True,
        "",
        "same",
        b"x",
    ),
    *((), (0,), (None, 1), (-1, -1), (1, 2, 3), [[1]], (2**31 - 1,) * 2, {}, {"a": 1}, {1}),
    *(GlobalName("a", "b"), Record(GlobalName("torch", "device"))),
]
ODD_SHAPES = [(), (0,), (1,), (3,), (0, 2), (2, 2), (1, 1, 1), (2, 1, 2, 2)]


@pytest.mark.parametrize("seed", range(40))
def test_any_damage_to_a_setting_or_a_weight_gives_a_graph_or_our_error(tmp_path, seed):
    model, x = random_model(seed, most_layers=2)
    torch.save(model, tmp_path / "m.pth")
    checkpoint, rng = open_checkpoint(tmp_path / "m.pth"), random.Random(seed)
    zeros = [Tensor.computed(FLOAT32, shape, list) for shape in ODD_SHAPES]
    for _, module in checkpoint.named_modules()[1:12]:
        for table, choices in (
            (module.attributes, [*ODD_VALUES, *zeros]),
            (module.parameters, zeros),
            (module.buffers, zeros),
        ):
            for name in [name for name in table if not name.endswith(("hooks", "kwargs"))]:
                original = table[name]
                for table[name] in rng.sample(choices, 4):
                    with suppress(NnconvertError):
                        assert lower(checkpoint, [tuple(x.shape)]).outputs
                table[name] = original


def test_lowering_imports_neither_numpy_nor_onnx_nor_torch(tmp_path):
    model = nn.Sequential(nn.utils.weight_norm(nn.Conv1d(2, 3, 1)), nn.Upsample(scale_factor=1.3), nn.LSTM(5, 2))
    torch.save(model.half(), tmp_path / "m.pth")
    script = (
        "import sys; from nnconvert._frontends.lower import lower; from nnconvert._formats.open import open_checkpoint;"
        "lower(open_checkpoint(sys.argv[1]), [(1, 2, 4)]); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.pth"], text=True).split()
    assert "nnconvert._layers.recurrent" in imported
    assert not {"numpy", "onnx", "torch"} & set(imported)
