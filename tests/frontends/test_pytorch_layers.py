"""PyTorch models, lowered from their files, against torch itself."""

from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

from nnconvert._formats.open import open_checkpoint
from nnconvert._formats.write.onnx import IR_VERSIONS
from nnconvert._frontends.lower import lower, supported_layers
from nnconvert._frontends.pytorch.classes import SEQUENTIALS
from nnconvert._model.dtype import FLOAT32, INT64
from tests.support.cases import cases
from tests.support.lowering import assert_close, assert_matches_torch, exported_in_float16, lowered, runner
from tests.support.random_models import flat, forward, random_model, randomize

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGE = (2, 4, 7, 9)

OPSETS = [opset for opset in IR_VERSIONS if opset >= 17]  # older ones are made by a pass, which has its own tests


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("seed", range(160))
def test_random_sequential_matches_torch_at_several_sizes(tmp_path, seed):
    assert_matches_torch(tmp_path, *random_model(seed), opset=OPSETS[seed % len(OPSETS)])


@pytest.mark.parametrize("seed", range(25))
def test_random_layer_runs_in_float16(tmp_path, seed):
    model, x = random_model(seed, most_layers=1)
    model, x = model.half().float(), x.half().to(x.dtype)
    torch.save(model, tmp_path / "model.pth")
    outputs = exported_in_float16(tmp_path, tmp_path / "model.pth", x)
    assert outputs[0].dtype.name == "float16"
    assert_close(outputs[:1], flat(forward(model, x))[:1], tolerance=2e-2)


def single(make, shape):
    return pytest.param(make, shape, id=" ".join(repr(make()).split())[:70])


@pytest.mark.parametrize("opset", [OPSETS[0], OPSETS[-1]])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        single(
            lambda: nn.Conv2d(4, 6, (2, 4), padding="same", dilation=(1, 2), groups=2, padding_mode="circular"), IMAGE
        ),
        single(lambda: nn.ConvTranspose2d(4, 2, 2, output_padding=2, dilation=3, groups=2), IMAGE),
        single(lambda: nn.MaxPool2d(2, 3, 1, ceil_mode=True), IMAGE),
        single(lambda: nn.MaxPool2d(2, 3, 1, dilation=3, ceil_mode=True, return_indices=True), IMAGE),
        single(lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGE),
        single(lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=2), IMAGE),
        single(lambda: nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(2)), IMAGE),
        single(lambda: nn.Sequential(nn.ZeroPad2d(3), nn.AvgPool2d(2)), IMAGE),
        single(lambda: nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, 1, 1, count_include_pad=False)), IMAGE),
        single(lambda: nn.Sequential(nn.Hardtanh(0, 0.1), nn.MaxPool2d(3, 2, return_indices=True)), IMAGE),
        single(lambda: nn.Sequential(nn.Hardtanh(0, 0.1), nn.AdaptiveMaxPool2d(3, return_indices=True)), IMAGE),
        single(lambda: nn.Sequential(nn.Sigmoid(), nn.LPPool2d(1.5, 3, 2, ceil_mode=True)), IMAGE),
        single(lambda: nn.AdaptiveAvgPool2d((5, 11)), IMAGE),
        single(lambda: nn.Upsample(scale_factor=(2.3, 0.7), mode="bicubic"), (1, 2, 10, 10)),
        single(lambda: nn.Upsample(scale_factor=1.2), (1, 2, 4, 4)),
        single(lambda: nn.Upsample(scale_factor=(1.2, 2.2)), (1, 1, 4, 80)),
        single(lambda: nn.Upsample(scale_factor=(2.2, 1.2), mode="nearest-exact"), (1, 4, 4, 4)),
        single(lambda: nn.Upsample(scale_factor=41), (1, 1, 5)),
        single(lambda: nn.CELU(-0.7), IMAGE),
        single(lambda: nn.GELU("tanh"), IMAGE),
        single(lambda: nn.LocalResponseNorm(4, 0.5), IMAGE),
        single(lambda: nn.LocalResponseNorm(3, 0.5), IMAGE),
        single(lambda: nn.GroupNorm(2, 4), IMAGE),
        single(lambda: nn.RMSNorm(9), IMAGE),
        single(lambda: nn.Unflatten(1, torch.Size([2, 2])), IMAGE),
        single(lambda: nn.Fold((4, 6), 2, stride=(2, 3), padding=1), (2, 8, 9)),
        single(lambda: nn.LSTM(5, 4, 2, bidirectional=True, proj_size=3), (6, 2, 5)),
        single(lambda: nn.GRU(5, 4, batch_first=True), (6, 5)),
        single(lambda: nn.TransformerEncoderLayer(6, 2, 5, activation="gelu"), (4, 2, 6)),
        single(lambda: nn.Conv2d(np.int64(4), 2, np.int64(3), np.int32(2)), IMAGE),
        single(lambda: nn.DataParallel(nn.Linear(9, 2)), IMAGE),
    ],
)
def test_layer_matches_torch(tmp_path, make, shape, opset):
    assert_matches_torch(tmp_path, randomize(make()), torch.randn(shape), opset=opset)


def test_every_layer_of_torch_that_takes_one_input_is_listed():
    names = {
        name
        for name in nn.modules.__all__
        if not name.startswith("Lazy") and "Loss" not in name and "Options" not in name
    }
    without_forward = {
        "Module",
        "ModuleList",
        "ModuleDict",
        "ParameterList",
        "ParameterDict",
        "Container",
        "RNNBase",
        "RNNCellBase",
    }
    several_inputs = {
        "Bilinear",
        "CosineSimilarity",
        "PairwiseDistance",
        "MultiheadAttention",
        "Transformer",
        "TransformerDecoder",
        "TransformerDecoderLayer",
    }
    others = {name for name in names if name.startswith(("MaxUnpool", "FractionalMaxPool"))}
    assert names - set(supported_layers()["pytorch"]) == without_forward | several_inputs | others


def test_distributed_data_parallel_is_its_module(tmp_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        layer, x = nn.Linear(3, 2), torch.randn(4, 3)
        graph = lowered(tmp_path, nn.parallel.DistributedDataParallel(layer), x.shape)
    finally:
        torch.distributed.destroy_process_group()
    assert_close(runner(tmp_path, graph)(x), [layer(x).detach()])


def test_lazy_layers_export_once_they_have_run(tmp_path):
    model = nn.Sequential(nn.LazyConv2d(3, 2), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2))
    model(torch.randn(IMAGE))
    assert_matches_torch(tmp_path, model, torch.randn(IMAGE))


@pytest.mark.parametrize(
    "apply",
    [
        lambda layer: nn.utils.weight_norm(layer),
        lambda layer: nn.utils.weight_norm(layer, dim=1),
        lambda layer: nn.utils.weight_norm(layer, dim=None),
        lambda layer: nn.utils.weight_norm(layer, dim=-2),
        lambda layer: nn.utils.spectral_norm(layer),
        lambda layer: prune.l1_unstructured(prune.ln_structured(layer, "weight", 1, 2, 0), "weight", 0.3),
        lambda layer: prune.random_unstructured(layer, "bias", 1),
    ],
)
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_stock_hooks_are_recomputed_not_read_from_the_stale_copy(tmp_path, kind, apply):
    layer, x = randomize(apply(kind(4, 3, 2))), torch.randn(IMAGE)
    found = runner(tmp_path, lowered(tmp_path, layer, IMAGE))(x)
    assert_close(found, [layer(x).detach()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_float_type_compute_in_float32(tmp_path, dtype):
    model, x = nn.Sequential(nn.Linear(9, 3), nn.GRU(3, 2)).to(dtype), torch.randn(2, 5, 9)
    graph = lowered(tmp_path, model, x.shape)
    assert {tensor.dtype for tensor in graph.constants.values()} <= {FLOAT32, INT64}
    assert_close(runner(tmp_path, graph)(x), flat(forward(model.float(), x)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_rms_norm_without_eps_takes_that_of_its_type(tmp_path, dtype):
    layer, x = nn.RMSNorm(8).to(dtype), (torch.randn(2, 8) / 1000).to(dtype)
    assert_close(runner(tmp_path, lowered(tmp_path, layer, x.shape))(x), [layer(x).detach()], tolerance=2e-3)


@pytest.mark.parametrize("case", cases("pytorch/torch-*-seq-*"))
def test_old_release_computes_what_it_did_then(tmp_path, case):
    inputs = case.arrays("input")
    graph = lower(open_checkpoint(case.file), [x.shape for x in inputs])
    assert_close(runner(tmp_path, graph)(*inputs), case.arrays("output"))


def test_torchvision_sequentials_on_the_list_keep_the_stock_forward():
    for name in SEQUENTIALS:
        package, _, kind = name.rpartition(".")
        assert getattr(import_module(package), kind).forward is nn.Sequential.forward, name


def classifier(*middle):
    return nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True), *middle)


def test_common_layers_become_the_plain_operators_that_runtimes_fuse(tmp_path):
    graph = lowered(tmp_path, classifier(nn.Dropout(), nn.Flatten(), nn.Linear(72, 2)), IMAGE)
    assert [node.op for node in graph.nodes] == ["Conv", "BatchNormalization", "Relu", "MaxPool", "Reshape", "Gemm"]
    assert {"0.weight", "1.running_var", "6.bias"} <= graph.constants.keys()


def test_a_linear_layer_fixes_the_image_size_with_a_note(tmp_path):
    graph = lowered(tmp_path, classifier(nn.Flatten(), nn.Linear(72, 2)), IMAGE)
    assert graph.inputs[0].axes == ("batch", 4, 7, 9)
    assert graph.notes == ["layer 5 (Linear) fixes the height at 7 and the width at 9."]


def test_an_adaptive_pool_leaves_the_image_size_free(tmp_path):
    graph = lowered(tmp_path, classifier(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 2)), IMAGE)
    assert (graph.inputs[0].axes, graph.outputs[0].axes) == (("batch", 4, "height", "width"), ("batch", 2))
    assert graph.notes == []


def test_an_input_that_reaches_an_embedding_holds_indices(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.ZeroPad1d(1), nn.Embedding(11, 3))
    (port,) = assert_matches_torch(tmp_path, model, torch.randint(11, (2, 3, 4))).inputs
    assert (port.dtype, port.index_range) == (INT64, (0, 10))


def test_tied_weights_are_one_constant_and_a_shared_layer_runs_at_each_place(tmp_path):
    shared, head = nn.Linear(9, 9), nn.Linear(9, 9, bias=False)
    head.weight = shared.weight
    graph = assert_matches_torch(tmp_path, nn.Sequential(shared, nn.Tanh(), shared, head), torch.randn(2, 9))
    assert list(graph.constants) == ["0.weight", "0.bias"]
    assert [layer.name for layer in graph.layers] == ["0", "1", "2", "3"]


def test_multiply_adds_are_half_of_torchs_count_of_operations(tmp_path):
    model = classifier(nn.ConvTranspose2d(6, 4, 3, 2, groups=2), nn.Linear(9, 5))
    with FlopCounterMode(display=False) as counter:
        model(torch.randn(IMAGE))
    assert 2 * sum(layer.multiply_adds for layer in lowered(tmp_path, model, IMAGE).layers) == counter.get_total_flops()
