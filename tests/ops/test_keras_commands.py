"""The commands on Keras models."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import nnconvert
from tests.support.cases import Case
from tests.support.keras_files import import_keras, predicted, saved
from tests.support.keras_models import example, randomise
from tests.support.lowering import assert_close

keras = import_keras()
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore")
CONVNET = Case("keras/k2-json-convnet")


def copied(tmp_path, model, twin):
    """`twin` with the weights of `model`."""
    torch.save(twin.state_dict(), tmp_path / "twin.pth")
    nnconvert.copy(saved(randomise(model), tmp_path / "m.keras"), tmp_path / "twin.pth", tmp_path / "out.pth")
    twin.load_state_dict(torch.load(tmp_path / "out.pth"))
    return twin.eval()


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_convnet_copies_into_the_equivalent_sequential(is_nested, tmp_path):
    base = [layers.Conv2D(3, 3, activation="relu"), layers.BatchNormalization(epsilon=1e-5), layers.MaxPooling2D()]
    base += [layers.DepthwiseConv2D(2, depth_multiplier=2), layers.SeparableConv2D(4, 1), layers.Conv2DTranspose(4, 2)]
    head = [layers.Flatten(), layers.BatchNormalization(epsilon=1e-5), layers.Dropout(0.5), layers.Dense(5, "relu")]
    x = keras.Input((10, 8, 3))
    body = [keras.Model(x, keras.Sequential(base)(x))] if is_nested else base
    model = keras.Sequential([keras.Input((10, 8, 3)), *body, *head, layers.Dense(5)])
    twin = nn.Sequential(
        *(nn.Conv2d(3, 3, 3), nn.ReLU(), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Conv2d(3, 6, 2, groups=3)),
        *(nn.Conv2d(6, 6, 1, groups=6, bias=False), nn.Conv2d(6, 4, 1), nn.ConvTranspose2d(4, 4, 2), nn.Flatten()),
        *(nn.BatchNorm1d(48), nn.Linear(48, 5), nn.ReLU(), nn.Linear(5, 5)),
    )
    twin, (images,) = copied(tmp_path, model, twin), example(model)
    assert_close([twin(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy()], predicted(model, [images]))


@pytest.mark.parametrize(("kind", "torch_kind"), [("LSTM", nn.LSTM), ("GRU", nn.GRU), ("SimpleRNN", nn.RNN)])
@pytest.mark.parametrize("both_ways", [False, True])
def test_recurrent_gates_copy_in_torchs_order(kind, torch_kind, both_ways, tmp_path, cli):
    layer = getattr(layers, kind)(3, return_sequences=True)
    model = keras.Sequential([keras.Input((4, 3)), layers.Bidirectional(layer) if both_ways else layer])
    twin = copied(tmp_path, model, nn.Sequential(torch_kind(3, 3, batch_first=True, bidirectional=both_ways)))
    assert_close([twin(torch.tensor(example(model)[0]))[0].detach().numpy()], predicted(model, example(model)))
    assert {each.max_abs for each in nnconvert.diff(tmp_path / "m.keras", tmp_path / "out.pth").tensors} == {0}
    assert cli("copy", "out.pth", "m.keras", "-o", "back.safetensors").code > 0  # two biases cannot become one


@pytest.mark.parametrize(
    ("own", "twin", "words"),
    [
        (lambda: [layers.GRU(3, reset_after=False)], lambda: [nn.GRU(2, 3)], "reset_after"),
        (
            lambda: [layers.Conv1D(3, 2), layers.Permute((2, 1)), layers.Flatten(), layers.Dense(2)],
            lambda: [nn.Conv1d(2, 3, 2), nn.Linear(9, 2)],
            "not certain",
        ),
    ],
)
def test_a_copy_that_could_be_wrong_is_refused(own, twin, words, tmp_path, cli):
    torch.save(nn.Sequential(*twin()).state_dict(), tmp_path / "twin.pth")
    file = saved(keras.Sequential([keras.Input((4, 2)), *own()]), tmp_path / "m.keras")
    outcome = cli("copy", file, "twin.pth", "-o", "out.pth")
    assert (outcome.code > 0, words in outcome.out + outcome.err) == (True, True)
    assert not (tmp_path / "out.pth").exists()


def test_diff_sees_one_model_in_two_formats_and_its_export(tmp_path, cli):
    own = [layers.Conv1D(3, 2, name="conv"), layers.GRU(3, name="gru"), layers.Dense(3, name="head")]
    model = randomise(keras.Sequential([keras.Input((4, 2)), *own]))
    nnconvert.export(saved(model, tmp_path / "a.keras"), tmp_path / "a.safetensors")
    assert cli("diff", "a.keras", saved(model, tmp_path / "b.h5")).code == 0
    assert cli("diff", "a.keras", "a.safetensors").code == 0
    own[2].bias.assign([0.0, 0, 0])
    report = nnconvert.diff(tmp_path / "a.keras", saved(model, tmp_path / "c.h5"))
    assert [tensor.name for tensor in report.tensors if tensor.status != "same"] == ["head.bias"]


def test_scaling_shows_frozen_layers_and_a_multi_optimizers_rates(tmp_path, cli):
    x = keras.Input((3,))
    model = keras.Model(x, layers.Dense(2, name="head")(layers.Dense(3, name="body")(layers.Dense(3, name="stem")(x))))
    model.get_layer("stem").trainable = False
    optimizers = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.01), {"body/.*": keras.optimizers.SGD(0.001)})
    model.compile(keras.optimizers.MultiOptimizer(optimizers), "mse")
    report = json.loads(cli("scaling", saved(model, tmp_path / "m.keras"), "--json").out)
    scales = {layer["name"]: layer["scale_w"] for layer in report["layers"]}
    assert (report["layerwise_scaled"], scales["stem"], scales["body"], scales["head"]) == (True, 0, 0.1, 1)
    nested = nnconvert.scaling(Case("keras/k2-h5-nested-frozen-base").file, activations=True)
    assert [layer.name for layer in nested.layers_of_note] == ["base.stem", "base.stem_bn"]
    assert not nested.layerwise_scaled


def test_run_shapes_and_profile_keep_keras_layout(tmp_path, cli):
    np.save(tmp_path / "x.npy", CONVNET.arrays("input")[0])
    assert cli("run", CONVNET.file, "x.npy", "-o", "y.npy").code == 0
    assert_close([np.load(tmp_path / "y.npy")], CONVNET.arrays("output"))
    _, height, width, _ = CONVNET.arrays("input")[0].shape
    assert nnconvert.shapes(CONVNET.file).layers[1].outputs == [(1, height - 2, width - 2, 4)]
    assert "conv2d_1" in cli("profile", CONVNET.file).out


def test_an_h5_file_beside_another_model_is_judged_and_named(cli, tmp_path):
    (tmp_path / "m").mkdir()
    plain = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    saved(plain, tmp_path / "m/plain.keras")
    saved(keras.Sequential([plain, layers.Lambda(lambda x: x)]), tmp_path / "m/code.h5")
    done = cli("inspect", "m", "--strict")
    assert (done.code, "also holds code.h5" in done.err, "code.h5: has a Lambda" in done.out) == (1, True, True)
    saved(plain, tmp_path / "m/second.keras")
    assert len(json.loads(cli("inspect", "m", "--json").out)["files"]) == 3


@pytest.mark.parametrize(("scale", "wanted"), [(1 / 255, 0.2), (2.0, 0.4)])
def test_pictures_are_not_scaled_twice(tmp_path, scale, wanted):
    Image.new("RGB", (2, 2), (51, 51, 51)).save(tmp_path / "a.png")
    model = keras.Sequential([keras.Input((2, 2, 3)), layers.Rescaling(scale), layers.Dense(3, use_bias=False)])
    model.set_weights([np.eye(3)])
    done = nnconvert.run(saved(model, tmp_path / "m.keras"), tmp_path / "a.png", keep=True, device="cpu")
    np.testing.assert_allclose(done.arrays()[0], wanted, 1e-6)
