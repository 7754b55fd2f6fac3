"""Classes and options that no fixture has, against torch's arithmetic for what their Lua source says."""

import pytest
import torch
from torch.nn import functional

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.torch7 import CLASS_NAMES
from tests.frontends.test_torch7 import RUNNABLE
from tests.support.torch7_files import Function, Instance, assert_close, exported, graph, layer, node, save

SEED = torch.Generator().manual_seed(0)


def random(*shape):
    return torch.randn(shape, generator=SEED)


def window(kernel, stride=1, pad=0, axes="HW"):
    return {prefix + axis: size for axis in axes for prefix, size in (("k", kernel), ("d", stride), ("pad", pad))}


def sequential(*children):
    return layer("Sequential", *children)


def branches(*children):
    return layer("ConcatTable", *children)


def scale(factor, **fields):
    return layer("MulConstant", constant_scalar=factor, **fields)


def linear(weight):
    return layer("Linear", weight=weight.numpy())


def as_ccn2(*children):
    """As loadcaffe wraps them."""
    to_batch_last, back = [[1, 4], [1, 3], [1, 2]], [[4, 1], [4, 2], [4, 3]]
    return sequential(layer("Transpose", permutations=to_batch_last), *children, layer("Transpose", permutations=back))


def window_sums(x, kernel, stride):
    return functional.avg_pool2d(x, kernel, stride, ceil_mode=True, divisor_override=1)


def normed(v, g):
    return g[:, None] * v / (v.square().sum(1, keepdim=True) + 1e-4).sqrt()


IMAGES, ROWS, VOLUMES = random(2, 4, 7, 7), random(2, 4), random(2, 4, 3, 5, 5)
KERNELS, BIAS, SQUARE, OTHER = random(6, 4, 3, 3), random(6), random(4, 4), random(4, 4)
CONV = {"nInputPlane": 4, "nOutputPlane": 6, "weight": KERNELS.numpy(), "bias": BIAS.numpy()}
HALF_CONV = CONV | {"weight": KERNELS[:, :2].numpy(), "groups": 2}
TRANSPOSED_CONV = {"nInputPlane": 4, "nOutputPlane": 6, "bias": BIAS.numpy()}
CUBES, MEAN, VARIANCE = random(6, 4, 2, 2, 2), random(4), random(4).exp()
CONV_3D = CONV | {"weight": CUBES.numpy()} | window(2, axes="THW")
STATISTICS = {"running_mean": MEAN.numpy(), "running_var": VARIANCE.numpy()}
IDENTITY, RELU_IN_PLACE = layer("Identity"), layer("ReLU", inplace=True)
SHARED, FLAT = linear(SQUARE), layer("View", size=(-1,))

# name: (model, input, what it computes)
CASES = {
    "convolution with one padding field": (
        layer("SpatialConvolutionMM", **CONV | {"weight": KERNELS.flatten(1).numpy()}, kW=3, kH=3, padding=1),
        IMAGES,
        lambda x: functional.conv2d(x, KERNELS, BIAS, padding=1),
    ),
    "one image": (
        sequential(layer("SpatialConvolution", **CONV, **window(3)), layer("SpatialMaxPooling", **window(2, 2))),
        IMAGES[0],
        lambda x: functional.max_pool2d(functional.conv2d(x, KERNELS, BIAS), 2),
    ),
    "cudnn groups": (
        layer("cudnn.SpatialConvolution", **HALF_CONV, **window(3, 2, 1)),
        IMAGES,
        lambda x: functional.conv2d(x, KERNELS[:, :2], BIAS, 2, 1, groups=2),
    ),
    "cudnn full convolution": (
        layer(
            "cudnn.SpatialFullConvolution", **TRANSPOSED_CONV, weight=KERNELS.transpose(0, 1).numpy(), **window(3, 2)
        ),
        IMAGES,
        lambda x: functional.conv_transpose2d(x, KERNELS.transpose(0, 1), BIAS, 2),
    ),
    "average pooling of 2014 sums": (
        layer("SpatialAveragePooling", kW=2, kH=2, dW=1, dH=1),
        IMAGES,
        lambda x: window_sums(x, 2, 1),
    ),
    "cudnn volumetric pooling": (
        layer("cudnn.VolumetricAveragePooling", **window(2, 1, axes="THW")),
        VOLUMES,
        lambda x: functional.avg_pool3d(x, 2, 1),
    ),
    **{
        name: (layer(name, **CONV_3D), VOLUMES, lambda x: functional.conv3d(x, CUBES, BIAS))
        for name in ("VolumetricConvolution", "cudnn.VolumetricConvolution")
    },
    "cudnn dilated convolution": (
        layer("cudnn.SpatialDilatedConvolution", **CONV, **window(3), dilationH=2, dilationW=3),
        IMAGES,
        lambda x: functional.conv2d(x, KERNELS, BIAS, dilation=(2, 3)),
    ),
    "cudnn volumetric dilated convolution": (
        layer("cudnn.VolumetricDilatedConvolution", **CONV_3D, dilationT=2, dilationH=1, dilationW=3),
        VOLUMES,
        lambda x: functional.conv3d(x, CUBES, BIAS, dilation=(2, 1, 3)),
    ),
    "cudnn volumetric full convolution": (
        layer("cudnn.VolumetricFullConvolution", **CONV_3D | {"weight": CUBES.transpose(0, 1).numpy()}),
        VOLUMES,
        lambda x: functional.conv_transpose3d(x, CUBES.transpose(0, 1), BIAS),
    ),
    "cudnn max pooling": (
        layer("cudnn.SpatialMaxPooling", **window(3, 2, 1)),
        IMAGES,
        lambda x: functional.max_pool2d(x, 3, 2, 1),
    ),
    "volumetric max poolings": (
        branches(
            layer("cudnn.VolumetricMaxPooling", **window(2, 2, axes="THW")),
            layer("VolumetricDilatedMaxPooling", **window(2, axes="THW"), dilationT=2, dilationH=1, dilationW=3),
        ),
        VOLUMES,
        lambda x: (functional.max_pool3d(x, 2), functional.max_pool3d(x, 2, 1, dilation=(2, 1, 3))),
    ),
    **{
        name: (layer(name, **STATISTICS), batch, lambda x: functional.batch_norm(x, MEAN, VARIANCE))
        for name, batch in (("cudnn.BatchNormalization", ROWS), ("cudnn.VolumetricBatchNormalization", VOLUMES))
    },
    **{
        name: (
            layer(name, size=3, alpha=0.6, beta=0.7, k=2),
            IMAGES,
            lambda x: functional.local_response_norm(x, 3, 0.6, 0.7, 2),
        )
        for name in ("cudnn.SpatialCrossMapLRN", "inn.SpatialCrossResponseNormalization")
    },
    **{
        name: (layer(name), IMAGES, lambda x: x.log_softmax(1))
        for name in ("SpatialLogSoftMax", "cudnn.SpatialLogSoftMax")
    },
    "cudnn sigmoid": (layer("cudnn.Sigmoid"), ROWS, torch.sigmoid),
    "cudnn tanh": (layer("cudnn.Tanh"), ROWS, torch.tanh),
    "tanh shrink": (layer("TanhShrink"), ROWS, functional.tanhshrink),
    "a layer on another GPU": (
        Instance("nn.GPU", ["torch.CudaTensor", 2], layer("GPU", scale(2)).fields),
        ROWS,
        lambda x: 2 * x,
    ),
    "a copy shields its input": (
        branches(IDENTITY, sequential(layer("Copy", outtype="torch.CudaTensor"), RELU_IN_PLACE)),
        ROWS,
        lambda x: (x, x.relu()),
    ),
    "a window past the input stays": (
        sequential(layer("SpatialMaxPooling", **window(1, 4), ceil_mode=True), layer("HardTanh")),
        IMAGES,
        lambda x: functional.pad(x[..., ::4, ::4], (0, 1, 0, 1), value=-1).clamp(-1, 1),
    ),
    "stochastic pooling": (
        sequential(layer("ReLU"), layer("inn.SpatialStochasticPooling", **window(2, 2))),
        IMAGES,
        lambda x: (window_sums(x.relu() ** 2, 2, 2) / window_sums(x.relu(), 2, 2)).nan_to_num(),
    ),
    "ccn2 convolution": (
        as_ccn2(
            layer("ccn2.SpatialConvolution", **CONV | {"weight": KERNELS.flatten(1).T.numpy()}, kH=3, dH=3, padding=0)
        ),
        IMAGES,
        lambda x: functional.conv2d(functional.pad(x, (0, 2, 0, 2)), KERNELS, BIAS, 3),
    ),
    "ccn2 poolings": (
        as_ccn2(layer("ccn2.SpatialMaxPooling", kW=3, dW=2), layer("ccn2.SpatialAvgPooling", kW=2, dW=1)),
        IMAGES,
        lambda x: functional.avg_pool2d(functional.max_pool2d(x, 3, 2), 2, 1),
    ),
    "ccn2 response norm": (
        as_ccn2(
            layer("ccn2.SpatialCrossResponseNormalization", size=3, addScale=0.2, powScale=0.7, minDiv=2, blocked=False)
        ),
        IMAGES,
        lambda x: functional.local_response_norm(x, 3, 0.6, 0.7, 2),
    ),
    "cudnn softmax": (layer("cudnn.SoftMax"), IMAGES, lambda x: x.flatten(1).softmax(1).view_as(x)),
    "cudnn log softmax": (layer("cudnn.LogSoftMax"), ROWS, lambda x: x.log_softmax(1)),
    "cudnn spatial softmax": (layer("cudnn.SpatialSoftMax"), IMAGES[0], lambda x: x.softmax(0)),
    **{
        f"waifu2x's {name}": (layer(name, negative_scale=0.1), ROWS, lambda x: functional.leaky_relu(x, 0.1))
        for name in ("LeakyReLU", "w2nn.LeakyReLU")
    },
    "waifu2x's squeeze and excitation": (
        sequential(
            branches(
                IDENTITY,
                sequential(layer("Mean", dimension=3), layer("Mean", dimension=3), layer("View", size=(-1, 4, 1, 1))),
            ),
            layer("w2nn.ScaleTable"),
            branches(IDENTITY, scale(3)),
            layer("w2nn.AuxiliaryLossTable", i=2),
            layer("w2nn.InplaceClip01"),
        ),
        IMAGES,
        lambda x: (3 * x * x.mean((2, 3), keepdim=True)).clamp(0, 1),
    ),
    "dropout without v2 scales": (layer("Dropout", p=0.25), ROWS, lambda x: x * 0.75),
    "slopes of one image": (
        layer("PReLU", weight=BIAS[:4].numpy()),
        IMAGES[0],
        lambda x: functional.prelu(x[None], BIAS[:4])[0],
    ),
    "broadcast scale": (
        layer("CMul", weight=BIAS[:4].view(1, 4, 1, 1).numpy()),
        IMAGES,
        lambda x: x * BIAS[:4].view(4, 1, 1),
    ),
    "shift of a flattened sample": (layer("CAdd", bias=IMAGES[0].flatten().numpy()), IMAGES, lambda x: x + IMAGES[0]),
    "rows above maxNorm": (
        layer("LookupTable", weight=SQUARE.numpy(), maxNorm=1.5),
        torch.tensor([[1, 4], [2, 3]]),
        lambda x: functional.embedding(x - 1, SQUARE.clone(), max_norm=1.5),
    ),
    "bilinear to a size": (
        layer("SpatialUpSamplingBilinear", oheight=9, owidth=4),
        IMAGES,
        lambda x: functional.interpolate(x, (9, 4), mode="bilinear", align_corners=True),
    ),
    "weight norm": (
        layer(
            "WeightNorm",
            layer("SpatialFullConvolution", **TRANSPOSED_CONV, **window(3)),
            v=KERNELS.flatten(1).numpy(),
            g=BIAS.numpy(),
            viewOut=(6, 4, 3, 3),
            outputDim=2,
        ),
        IMAGES,
        lambda x: functional.conv_transpose2d(
            x, normed(KERNELS.flatten(1), BIAS).view_as(KERNELS).transpose(0, 1), BIAS
        ),
    ),
    "replicas run once": (layer("DataParallelTable", scale(2), scale(2)), ROWS, lambda x: 2 * x),
    "reductions": (
        branches(layer("Min", dimension=-1), layer("Sum", dimension=1, nInputDims=1, squeeze=False, sizeAverage=True)),
        ROWS,
        lambda x: (x.amin(1), x.mean(1, keepdim=True)),
    ),
    "quotient and minimum": (
        sequential(branches(IDENTITY, layer("Exp")), branches(layer("CDivTable"), layer("CMinTable"))),
        ROWS,
        lambda x: (x / x.exp(), x.minimum(x.exp())),
    ),
    "squeeze keeps a batch": (sequential(layer("Unsqueeze", pos=2), layer("Squeeze")), ROWS, lambda x: x),
    "view folds rows into the batch": (layer("View", size=(49,), numInputDims=3), IMAGES, lambda x: x.view(-1, 49)),
    "view parts one image": (layer("View", size=(98,), numInputDims=3), IMAGES[0], lambda x: x.view(2, 98)),
    "view of -1 flattens the batch": (layer("View", size=(-1,)), IMAGES, lambda x: x.flatten()),
    "reshape of one sample": (layer("Reshape", size=(4, 49)), IMAGES[0], lambda x: x.view(4, 49)),
    "depth concat centres": (
        layer("DepthConcat", IDENTITY, layer("SpatialMaxPooling", **window(4)), dimension=2),
        IMAGES,
        lambda x: torch.cat([x, functional.pad(functional.max_pool2d(x, 4, 1), (1, 2, 1, 2))], 1),
    ),
    "stored clones keep their weights": (
        sequential(branches(IDENTITY, IDENTITY, scale(2)), layer("MapTable", linear(SQUARE), linear(OTHER))),
        ROWS,
        lambda x: (x @ SQUARE.T, x @ OTHER.T, 2 * x @ SQUARE.T),
    ),
    "in place reaches aliases, not copies": (
        branches(
            IDENTITY, layer("View", size=(2, 2)), layer("Dropout", p=0.5, v2=True), scale(1), RELU_IN_PLACE, scale(2)
        ),
        ROWS,
        lambda x: (x.relu(), x.relu().view(-1, 2, 2), x, x, x.relu(), 2 * x.relu()),
    ),
    "in place through a slice": (
        branches(
            IDENTITY,
            sequential(layer("SplitTable", dimension=2), layer("SelectTable", index=1), scale(0, inplace=True)),
        ),
        ROWS,
        lambda x: (x * torch.tensor([0, 1, 1, 1]), 0 * x[:, 0]),
    ),
    "reshape copies a strided slice": (
        branches(
            IDENTITY,
            sequential(
                layer("SplitTable", dimension=2),
                layer("SelectTable", index=1),
                layer("Reshape", size=(49,)),
                RELU_IN_PLACE,
            ),
        ),
        IMAGES,
        lambda x: (x, x[:, 0].flatten(1).relu()),
    ),
    "a sum in place": (
        sequential(
            branches(IDENTITY, scale(2)), branches(layer("SelectTable", index=1), layer("CAddTable", inplace=True))
        ),
        ROWS,
        lambda x: (3 * x, 3 * x),
    ),
    "nn.Tanh is never in place": (branches(IDENTITY, layer("Tanh", inplace=True)), ROWS, lambda x: (x, x.tanh())),
    "one instance, twice in a row": (
        sequential(SHARED, layer("Tanh"), SHARED),
        ROWS,
        lambda x: (x @ SQUARE.T).tanh() @ SQUARE.T,
    ),
    "one instance has one buffer": (
        branches(SHARED, sequential(scale(2), SHARED)),
        ROWS,
        lambda x: (2 * x @ SQUARE.T, 2 * x @ SQUARE.T),
    ),
    "one instance in place, all through a block": (
        branches(sequential(RELU_IN_PLACE, scale(-2), RELU_IN_PLACE, scale(3)), IDENTITY),
        ROWS,
        lambda x: (0 * x, x.relu()),
    ),
}
REFUSED = {
    r"earlier result of layer 1\.1\.1 \(ReLU\)": branches(RELU_IN_PLACE, sequential(scale(2), RELU_IN_PLACE)),
    r"earlier result of layer 1\.1\.1 \(View\)": branches(FLAT, sequential(scale(2), FLAT)),
    "its own output": sequential(layer("View", size=(-1, 4)), SHARED, RELU_IN_PLACE, SHARED),
    "updateOutput": layer("Tanh", updateOutput=Function()),
    "stochastic_inference": layer("Dropout", p=0.5, v2=True, stochastic_inference=True),
    r"size \(4\) is even": layer("SpatialCrossMapLRN", size=4, alpha=1, beta=1, k=1),
    "blocked": layer("ccn2.SpatialCrossResponseNormalization", size=3, addScale=1, powScale=1, minDiv=1),
    "index is not 1": layer("Padding", dim=2, pad=1, index=2),
    "kH is missing": layer("SpatialMaxPooling", kW=2),
    "dimension is no position": layer("Max", dimension=1.5),
    r"call for \[6, 4, 5, 5\]": layer("SpatialConvolution", **CONV, **window(5)),
    "does not run before it": layer("SpatialMaxUnpooling", pooling=layer("SpatialMaxPooling", **window(2))),
    "other than float": layer("Copy", outtype="torch.ByteTensor"),
    "share memory": sequential(layer("Replicate", nfeatures=2), RELU_IN_PLACE),
    "other than a list of modules": layer("Sequential", modules=[1]),
    "cannot follow": graph(node(), node(None, criterion=layer("MSECriterion"))),
    "my.ReLU": layer("my.ReLU"),
}


@pytest.fixture
def export(tmp_path):
    return lambda model, *shapes: exported(save(tmp_path / "model.t7", model), tmp_path, shapes)


@pytest.mark.parametrize("name", CASES)
def test_class(export, name):
    model, x, compute = CASES[name]
    _, run = export(model, x.shape)
    is_one_image = x.ndim == 3
    for batch in [x] if is_one_image else [x, x[:1], torch.cat([x, x.flip(0)])]:
        wanted = compute(batch)
        assert_close(run(batch.numpy()), wanted if isinstance(wanted, tuple) else [wanted])


def test_every_class_is_run_here_or_has_a_recorded_output(tmp_path):
    files = [save(tmp_path / "all.t7", branches(*(model for model, _, _ in CASES.values())))]
    files += [case.values[0].file for case in RUNNABLE]
    covered = {module.class_name for file in files for _, module in open_checkpoint(file).named_modules()}
    assert CLASS_NAMES - covered == set()


@pytest.mark.parametrize("cause", REFUSED)
def test_refusal(export, cause):
    with pytest.raises(UnsupportedError, match=cause):
        export(sequential(IDENTITY, REFUSED[cause]), IMAGES.shape)


def test_ccn2_pooling_refuses_a_size_that_its_releases_round_differently(export):
    with pytest.raises(UsageError, match="fit exactly"):
        export(as_ccn2(layer("ccn2.SpatialMaxPooling", kW=2, dW=2)), IMAGES.shape)


def test_view_drops_a_batch_of_one_and_says_so(export):
    lowered, run = export(layer("View", size=(196,)), (1, 4, 7, 7))
    assert lowered.inputs[0].axes[0] == 1
    assert "drops a batch of 1" in lowered.notes[0]
    assert_close(run(IMAGES[:1].numpy()), [IMAGES[0].flatten()])


def test_view_with_a_dynamic_batch_says_where_it_differs(export):
    lowered, _ = export(layer("View", size=(196,)), IMAGES.shape)
    assert lowered.outputs[0].axes == ("batch", 196)
    assert "keeps the batch axis" in lowered.notes[0]


def test_depth_concat_follows_the_input_size(export):
    halved = layer("SpatialMaxPooling", **window(2, 2))
    _, run = export(layer("DepthConcat", halved, IDENTITY, dimension=2), (2, 4, 4, 4))
    wanted = torch.cat([functional.pad(functional.max_pool2d(IMAGES, 2), (2, 2, 2, 2)), IMAGES], 1)
    assert_close(run(IMAGES.numpy()), [wanted])


def test_a_graph_of_two_inputs_and_two_outputs(export):
    start = node()
    second, first = node(None, start, selectindex=2), node(None, start, selectindex=1)
    product = node(linear(SQUARE), first)
    difference = node(layer("CSubTable"), second, product)
    model = graph(start, second, first, product, difference, node(None, difference, product), nInputs=2)
    _, run = export(model, SQUARE.shape, OTHER.shape)
    assert_close(run(SQUARE.numpy(), OTHER.numpy()), [OTHER - SQUARE @ SQUARE.T, SQUARE @ SQUARE.T])


def test_a_chain_of_400_layers(export):
    nodes = [node()]
    for _ in range(400):
        nodes.append(node(layer("AddConstant", constant_scalar=1, inplace=True), nodes[-1]))
    _, run = export(graph(*nodes), ROWS.shape)
    assert_close(run(ROWS.numpy()), [ROWS + 400])
