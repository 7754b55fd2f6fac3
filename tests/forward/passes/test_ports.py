"""Taken outputs, names, dtypes and metadata: of an ONNX file, and of a direct export."""

from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from safetensors import safe_open
from torch import nn

import nnconvert
from tests.support.onnx_files import changed, normal, operators, run_onnx, save_onnx

TWO_BRANCHES = """(float[n, 4] a, float[n, 2] b) => (float[n, 4] y, float[n, 2] z)
    { inner = Neg(a) y = Relu(inner) z = Abs(b) }"""


@pytest.fixture
def net():
    torch.manual_seed(0)
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    model = nn.Sequential(OrderedDict(features=features, head=head)).eval().requires_grad_(False)
    torch.save(model, "m.pth")
    return model


def names(values):
    return [value.name for value in values]


def test_an_inner_value_of_a_file_drops_all_that_it_does_not_need():
    save_onnx(TWO_BRANCHES)
    result = changed(take_output="inner")
    assert (names(result.inputs), operators(), result.proof.level) == (["a"], ["Neg"], "original")
    assert [(value.name, value.shape) for value in result.outputs] == [("inner", ["n", 4])]


def test_outputs_come_in_the_order_typed_under_their_new_names():
    save_onnx(TWO_BRANCHES)
    result = changed(take_output=[1, "y"], output_names="y,inner", input_shapes=["b=3,2", "first=3,4:float64"])
    assert (names(result.inputs), names(result.outputs)) == (["first", "b"], ["y", "inner"])
    a, b = normal(5, 4), normal(5, 2)
    found = run_onnx("out.onnx", a.astype(float), b)
    np.testing.assert_array_equal(found[0], abs(b))
    np.testing.assert_array_equal(found[1], np.maximum(-a, 0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"take_output": "iner"}, "Did you mean inner"),
        ({"take_output": ["y", 0]}, "twice"),
        ({"output_names": "one"}, "2 outputs"),
        ({"output_names": "a,c"}, "one name"),
        ({"dynamic": "5"}, "axis 5"),
        ({"keep_io_types": True}, "--dtype f16"),
        ({"calibrate": normal(1, 4)}, "--dtype int8"),
    ],
)
def test_flags_that_do_not_fit(flags, message):
    save_onnx(TWO_BRANCHES)
    with pytest.raises(nnconvert.UsageError, match=message):
        changed(**flags)


def test_layers_and_containers_of_a_direct_export(net):
    result = changed("m.pth", take_output=["features", "features.1", "features.2"], input_shapes=["image=1,3,8,8"])
    assert (names(result.inputs), names(result.outputs)) == (["image"], ["output0", "output1", "output2"])
    assert (result.proof.wording, "Gemm" in operators()) == ("matches PyTorch", False)
    x = torch.randn(2, 3, 9, 7)
    wanted = net.features(x), net.features[:2](x), net.features(x)
    for found, tensor in zip(run_onnx("out.onnx", x.numpy()), wanted, strict=True):
        np.testing.assert_allclose(found, tensor, atol=1e-5)


def test_the_other_commands_take_an_output_too(net):
    flags, x = {"take_output": "features", "input_shapes": [(1, 3, 8, 8)]}, torch.randn(2, 3, 8, 8)
    np.testing.assert_allclose(nnconvert.run("m.pth", x, keep=True, **flags).arrays()[0], net.features(x), atol=1e-5)
    assert nnconvert.shapes("m.pth", **flags).outputs == [(1, 4, 6, 6)]
    layers = [f"features.{n}" for n in range(4)]
    assert names(nnconvert.profile("m.pth", runs=1, **flags).layers) == layers
    assert names(nnconvert.scaling("m.pth", activations=True, **flags).activations) == layers
    save_onnx(TWO_BRANCHES)
    a, b = normal(3, 4), normal(3, 2)
    np.testing.assert_array_equal(nnconvert.run("m.onnx", [a, b], take_output="inner", keep=True).arrays()[0], -a)
    assert nnconvert.shapes("m.onnx", take_output="inner").outputs == [(1, 4)]


@pytest.mark.parametrize(
    ("dynamic", "axes"), [("none", [1, 3, 8, 8]), ("batch", ["batch", 3, 8, 8]), ("2,3", [1, 3, "height", "width"])]
)
def test_the_axes_of_a_direct_export(net, dynamic, axes):
    result = changed("m.pth", dynamic=dynamic, input_shapes=[(1, 3, 8, 8)])
    assert (result.inputs[0].shape, result.outputs[0].shape) == (axes, [axes[0], 2])


def test_an_axis_that_a_layer_fixes_is_refused():
    torch.save(nn.Sequential(nn.Conv2d(1, 1, 3), nn.Flatten(), nn.Linear(4, 2)), "m.pth")
    with pytest.raises(nnconvert.UnsupportedError, match=r"(?s)axis 2 of input0.*layer 2 \(Linear\) fixes"):
        changed("m.pth", dynamic="0,2,3")


@pytest.mark.parametrize(
    ("flags", "level"), [({"opset": 11, "simplify": True}, "torch"), ({"dtype": "int8"}, "original")]
)
def test_the_proof_claims_only_what_holds_of_the_written_file(net, flags, level):
    proof = changed("m.pth", input_shapes=["1,3,8,8:uint8"], **flags).proof
    assert (proof.level, "PyTorch" in proof.wording) == (level, level == "torch")
    x = torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    np.testing.assert_allclose(run_onnx("out.onnx", x.numpy())[0], net(x.float()), rtol=0.05)


def test_metadata(cli, net):
    entries = ["--metadata", "source=a=b", "--metadata", "format=mlx", "--metadata", "empty="]
    wanted = {"source": "a=b", "format": "mlx", "empty": ""}
    assert cli("export", "m.pth", "--onnx", "--input-shape", "1,3,8,8", *entries).code == 0
    assert {entry.key: entry.value for entry in onnx.load("m.onnx").metadata_props} == wanted
    assert cli("export", "m.pth", "--safetensors", *entries).code == 0
    assert safe_open("m.safetensors", "numpy").metadata() == wanted
    assert "not to --npz" in cli("export", "m.pth", "--npz", *entries).err
    assert "KEY=VALUE" in cli("export", "m.pth", "--onnx", "--metadata", "plain").err


@pytest.mark.parametrize(
    "flags", [{"metadata": {"by": "\udcff"}}, {"output_names": "\udcff"}, {"input_shapes": ["\udcff=2"]}], ids=range(3)
)
def test_text_that_is_no_utf8_is_refused(flags):
    save_onnx("(float[2] x) => (float[2] y) { y = Relu(x) }")
    with pytest.raises(nnconvert.UsageError, match="not UTF-8"):
        changed(**flags)
