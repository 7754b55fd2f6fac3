import json
import random
import subprocess
import sys

import onnx
import pytest
import torch
from onnx import helper
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nnconvert._errors import UsageError
from nnconvert._ops.shapes import shapes
from tests.support.cases import Case

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def as_pth(model, folder, shape=None):
    torch.save(model, folder / "model.pth")
    return folder / "model.pth"


def as_onnx(model, folder, shape):
    free = {"x": {0: "n"} | {axis: f"size{axis}" for axis in range(2, len(shape))}}
    path = folder / "model.onnx"
    torch.onnx.export(model.eval(), torch.zeros(shape), path, dynamo=False, input_names=["x"], dynamic_axes=free)
    return path


def probed_field(model, shape, positions):
    """The widest stretch of the last axis that has a gradient, over some outputs in the middle."""
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 0.5, 1)
    x = torch.ones(shape, requires_grad=True)
    y = model(x)
    widths = []
    for position in range(y.shape[-1] // 2, y.shape[-1] // 2 + positions):
        (gradient,) = torch.autograd.grad(y[..., position].sum(), x, retain_graph=True)
        cells = gradient.reshape(-1, shape[-1]).any(0).nonzero()
        widths.append(int(cells.max() - cells.min()) + 1)
    return max(widths)


def random_layer(rng):
    kernel, stride = rng.randint(2, 4), rng.randint(1, 2)
    return rng.choice(
        [
            nn.Conv1d(2, 2, kernel, stride, rng.randint(0, 2), rng.randint(1, 2)),
            nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"),
            nn.AvgPool1d(kernel, stride, ceil_mode=True),
            nn.ConvTranspose1d(2, 2, kernel, stride, rng.randint(0, 1)),
            nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", "linear"])),
            nn.ConstantPad1d((1, 2), 0),
        ]
    )


@pytest.mark.parametrize("save", [as_pth, as_onnx])
def test_random_stacks_match_torch_in_shape_work_and_gradient(tmp_path, save):
    rng, shape = random.Random(save.__name__), (1, 2, 640)
    for _ in range(20):
        model = nn.Sequential(*(random_layer(rng) for _ in range(rng.randint(1, 4))), nn.Conv1d(2, 2, 1))
        field = probed_field(model, shape, 16)
        result = shapes(save(model, tmp_path, shape), input_shapes=[shape])
        with FlopCounterMode(display=False) as counter:
            output = model(torch.ones(shape))
        assert result.outputs == [output.shape], model
        assert result.layers[-1].receptive_field == (field,), model
        assert 2 * result.multiply_adds == counter.get_total_flops(), model
        assert result.parameters == sum(parameter.numel() for parameter in model.parameters()), model


@pytest.mark.parametrize(
    "layer",
    [
        nn.AdaptiveAvgPool2d(20),
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(scale_factor=2, mode="bicubic"),
        nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(16, 4, 1)),
        nn.Conv2d(4, 4, 3, 2, 1, padding_mode="circular"),
        nn.CircularPad2d(2),
        nn.LocalResponseNorm(3),
        nn.LocalResponseNorm(2),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_made_of_several_nodes_match_the_gradient(tmp_path, layer):
    model, shape = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), layer, nn.Conv2d(4, 1, 3)), (1, 1, 48, 48)
    field = probed_field(model, shape, 5)
    assert shapes(as_pth(model, tmp_path), input_shapes=[shape]).layers[-1].receptive_field == (field, field)


def test_a_norm_over_space_sees_all_and_keeps_the_stride(tmp_path):
    last = shapes(as_pth(nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.GroupNorm(2, 4)), tmp_path)).layers[-1]
    assert (last.receptive_field, last.total_stride) == (("all", "all"), (2, 2))


def test_a_response_norm_makes_no_spatial_axis_of_the_channels(tmp_path):
    result = shapes(as_pth(nn.Sequential(nn.LocalResponseNorm(2), nn.Conv2d(4, 4, 3)), tmp_path))
    assert (result.spatial_axes, result.layers[-1].receptive_field) == ([2, 3], (3, 3))


@pytest.mark.parametrize("save", [as_pth, as_onnx])
def test_a_single_cell_keeps_its_field_when_it_is_flattened(tmp_path, save):
    model, shape = nn.Sequential(nn.Conv2d(1, 4, 3, 4), nn.Flatten(), nn.Linear(4, 2)), (1, 1, 6, 6)
    result = shapes(save(model, tmp_path, shape), input_shapes=[shape])
    assert [layer.receptive_field for layer in result.layers] == [(3, 3), (3, 3), ("all", "all")]


class Branches(nn.Module):
    """A skip connection around a down and up path, and two branches that look opposite ways."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(1, 4, 3, 2, 1), nn.PixelShuffle(2)
        self.left, self.right = nn.Conv2d(2, 1, (1, 4)), nn.Conv2d(2, 1, (1, 3))

    def forward(self, x):
        x = torch.cat([x, self.up(self.down(x))], 1)
        return self.left(nn.functional.pad(x, (3, 0))) + self.right(nn.functional.pad(x, (0, 2)))


def test_the_field_is_right_across_branches_and_their_sizes_must_agree(tmp_path):
    model, shape = Branches(), (1, 1, 8, 32)
    field = probed_field(model, shape, 2)
    result = shapes(as_onnx(model, tmp_path, shape), input_shapes=[shape])
    assert (result.layers[-1].receptive_field, result.layers[-1].total_stride) == ((3, field), (1, 1))
    assert [(fit.smallest, fit.step) for fit in result.fits] == [(2, 2), (2, 2)]


def test_a_resnet18_reaches_435_cells_at_stride_32(tmp_path):
    from torchvision.models.resnet import BasicBlock

    def stage():
        return BasicBlock(2, 2, 2, nn.Conv2d(2, 2, 1, 2)), BasicBlock(2, 2)

    stem = nn.Conv2d(3, 2, 7, 2, 3), nn.MaxPool2d(3, 2, 1), BasicBlock(2, 2), BasicBlock(2, 2)
    model = nn.Sequential(*stem, *stage(), *stage(), *stage(), nn.AdaptiveAvgPool2d(1))
    result = shapes(as_onnx(model, tmp_path, (1, 3, 64, 64)))
    body, pool = result.layers[-2:]
    assert (body.outputs, body.receptive_field, body.total_stride) == ([(1, 2, 7, 7)], (435, 435), (32, 32))
    assert pool.receptive_field == ("all", "all")


def test_channels_last_has_its_spatial_axes_in_the_middle():
    case = Case("bigdl/nhwc-global-pool-weight-file-v2-4")
    result = shapes(case.file, input_shapes=[array.shape for array in case.arrays("input")])
    assert result.spatial_axes == [1, 2]
    assert result.outputs == [array.shape for array in case.arrays("output")]


def test_a_shared_layer_counts_its_parameters_once_and_its_work_twice(tmp_path):
    layer = nn.Linear(4, 4)
    result = shapes(as_pth(nn.Sequential(layer, layer), tmp_path))
    assert (result.parameters, result.multiply_adds) == (20, 32)


class Renumbered(nn.Embedding):
    def __init__(self):
        super().__init__(100, 2)
        self.register_buffer("order", torch.arange(100).flip(0))

    def forward(self, x):
        return super().forward(self.order[x.argmax(1)])


def test_onnx_indices_are_no_parameters(tmp_path):
    assert shapes(as_onnx(Renumbered(), tmp_path, (1, 3))).parameters == 100 * 2


def handmade(folder, *nodes, opset=19):
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 1, "n"])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "graph", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), folder / "model.onnx")
    return folder / "model.onnx"


def test_onnx_ceil_mode_drops_the_window_that_the_runtime_drops(tmp_path):
    pool = helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    expected = nn.MaxPool1d(2, 2, 1, ceil_mode=True)(torch.ones(1, 1, 5)).shape
    assert shapes(handmade(tmp_path, pool), input_shapes=[(1, 1, 5)]).outputs == [expected]


def test_onnx_shapes_that_only_a_run_would_tell_end_the_table_with_a_note(tmp_path):
    nodes = helper.make_node("Relu", ["x"], ["r"]), helper.make_node("NonZero", ["r"], ["y"], "search")
    result = shapes(handmade(tmp_path, *nodes), input_shapes=[(1, 1, 5)])
    assert [layer.type for layer in result.layers] == ["Relu"]
    assert "search (NonZero)" in result.notes[0]


@pytest.mark.parametrize(
    ("shape", "words"),
    [((1, 5, 8, 8), "Conv.*size 3 on axis 1"), ((1, 3, 2, 2), "Conv.*spans 3"), ((1, 3, 9, 9), "Gemm.*size 72")],
)
def test_onnx_misfits_name_the_node_and_what_would_fit(tmp_path, shape, words):
    path = as_onnx(nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(72, 2)), tmp_path, (1, 3, 8, 8))
    with pytest.raises(UsageError, match=f"{words}.*\n--input-shape 1,3,8,8 would fit"):
        shapes(path, input_shapes=[shape])


@pytest.mark.parametrize(("typed", "words"), [("1,0", "sizes from 1 up"), ("99999999,99999999", "larger than any")])
def test_impossible_input_shapes_are_refused(cli, tmp_path, typed, words):
    code, _, err = cli("shapes", as_pth(nn.ReLU(), tmp_path), "--input-shape", typed)
    assert code == 2
    assert words in err


def test_the_command_prints_a_row_for_each_layer(cli, tmp_path):
    as_pth(nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.MaxPool2d(2)), tmp_path)
    rows = [line.split() for line in cli("shapes", "model.pth", "--input-shape", "1x3x8x8").out.splitlines()]
    assert ["0", "Conv2d", "1x4x4x4", "1", "112", "1,728", "2", "3"] in rows
    assert ["1", "MaxPool2d", "1x4x2x2", "0", "4", "5"] in rows
    report = json.loads(cli("shapes", "model.pth", "--json").out)
    assert report["outputs"] == [[1, 4, 56, 56]]
    assert report["fits"] == [{"axes": [[0, 2], [0, 3]], "smallest": 3, "largest": None, "step": 1}]


def test_a_model_that_needs_code_is_told_what_to_type(cli, tmp_path):
    as_pth(nn.Linear(2, 2).state_dict(), tmp_path)
    code, _, err = cli("shapes", "model.pth")
    assert code == 2
    assert "nnconvert shapes model.pth --model" in err
    report = json.loads(cli("shapes", "model.pth", "--model", "torch.nn:Linear", "--args", "[2, 2]", "--json").out)
    assert (report["outputs"], report["parameters"], report["multiply_adds"]) == ([[1, 2]], 6, 4)


def test_a_stored_model_needs_no_heavy_import(tmp_path):
    path = as_pth(nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), tmp_path)
    script = (
        "import sys; from nnconvert._cli.app import run; code = run(['shapes', sys.argv[1]]);"
        "print(code, sorted({'numpy', 'torch', 'onnx', 'rich'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "0 []"
