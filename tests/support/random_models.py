"""Seeded random Sequentials of stock torch.nn layers, with random options."""

import copy
import random
import warnings

import torch
from torch import nn

INF = float("inf")
VOCABULARY = 7
MOST_ELEMENTS = 20_000


def random_model(seed, most_layers=5):
    """A model in evaluation mode, and an input that it takes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.randint(1, 3), rng.choice([1, 2, 3, 4, 6, 8]), *(rng.randint(2, 9) for _ in range(3))]
    shape = shape[: rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5, 5])]
    takes_indices = len(shape) < 4 and rng.random() < 0.15
    first = x = torch.randint(VOCABULARY, shape) if takes_indices else torch.randn(shape)
    layers, count = [], rng.randint(1, most_layers)
    while len(layers) < count and isinstance(x, torch.Tensor):
        make = rng.choice(MAKERS) if x.is_floating_point() else embedding
        with warnings.catch_warnings(action="ignore"):
            try:
                layer = randomize(make(rng, list(x.shape)))
            except (ValueError, AssertionError, IndexError, AttributeError):  # options that do not fit this shape
                continue
        if (y := forward(layer, x)) is not None:
            layers, x = [*layers, layer], y
    return nn.Sequential(*layers).eval(), first


def forward(model, x):
    """The model's result. None if it rejects `x`, or if a layer gives something empty, too large or undefined."""
    x = x.clone()
    for layer in copy.deepcopy(model if type(model) is nn.Sequential else [model]):  # max_norm changes the weights
        if _wraps_cropped_cells(layer, x):
            return None
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                x = layer(x)
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return None
        if not all(y.dim() and 0 < y.numel() < MOST_ELEMENTS and y.abs().max() < 1e4 for y in flat(x)):
            return None
    return x


def _wraps_cropped_cells(layer, x):
    """torch then reads memory that it has not written."""
    if not type(layer).__name__.startswith("CircularPad"):
        return False
    sides = zip(layer.padding[::2], layer.padding[1::2], reversed(x.shape), strict=False)
    return any(max(before, after) > size + min(before, after, 0) for before, after, size in sides)


def flat(result):
    return [result] if isinstance(result, torch.Tensor) else [y for item in result for y in flat(item)]


def randomize(layer):
    """Fresh layers hold ones and zeros, which would hide a missing gain or offset."""
    with torch.no_grad():
        for name, tensor in layer.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2) if name.endswith("running_var") else tensor.add_(torch.randn_like(tensor) / 4)
    return layer.eval()


def coin(rng):
    return rng.random() < 0.5


def sizes(rng, count, low, high):
    """One number for all axes, or one for each."""
    return tuple(rng.randint(low, high) for _ in range(count)) if coin(rng) else rng.randint(low, high)


def spatial(rng, shape, name):
    """The class for this shape, its number of axes and its channels. Now and then the input counts as unbatched."""
    count = len(shape) - (1 if rng.random() < 0.15 else 2)
    return getattr(nn, f"{name}{count}d"), count, shape[-count - 1]


def divisor_of(rng, number):
    return rng.choice([factor for factor in range(1, number + 1) if number % factor == 0])


def window(rng, count):
    return {
        "kernel_size": sizes(rng, count, 1, 4),
        "stride": sizes(rng, count, 1, 3),
        "padding": sizes(rng, count, 0, 2),
    }


def convolution(rng, shape):
    is_transposed = rng.random() < 0.4
    kind, count, channels = spatial(rng, shape, "ConvTranspose" if is_transposed else "Conv")
    groups = divisor_of(rng, channels)
    options = window(rng, count) | {"dilation": sizes(rng, count, 1, 3), "groups": groups, "bias": coin(rng)}
    if is_transposed:
        options["output_padding"] = sizes(rng, count, 0, 2)
    else:
        options["padding_mode"] = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        options |= rng.choice([{}, {}, {"padding": "valid"}, {"padding": "same", "stride": 1}])
    return kind(channels, groups * rng.randint(1, 3), **options)


def max_pool(rng, shape):
    kind, count, _ = spatial(rng, shape, "MaxPool")
    options = {"dilation": sizes(rng, count, 1, 2), "ceil_mode": coin(rng), "return_indices": rng.random() < 0.15}
    return kind(**window(rng, count), **options)


def average_pool(rng, shape):
    kind, count, _ = spatial(rng, shape, "AvgPool")
    divisor = {"divisor_override": rng.choice([None, None, 1, 5])} if count > 1 else {}
    return kind(**window(rng, count), ceil_mode=coin(rng), count_include_pad=coin(rng), **divisor)


def lp_pool(rng, shape):
    kind, count, _ = spatial(rng, shape, "LPPool")
    kernel = sizes(rng, count, 1, 3) if count > 1 else rng.randint(1, 3)
    return kind(rng.choice([1, 2, 4, INF, -INF]), kernel, rng.choice([None, sizes(rng, count, 1, 3)]), coin(rng))


def adaptive_pool(rng, shape):
    name = rng.choice(["AdaptiveAvgPool", "AdaptiveMaxPool"])
    kind, count, _ = spatial(rng, shape, name)
    size = rng.choice([1, sizes(rng, count, 1, 7), (None, *[2] * (count - 1)) if count > 1 else 2])
    return kind(size, return_indices=True) if "Max" in name and rng.random() < 0.2 else kind(size)


def padding(rng, shape):
    name = rng.choice(["ZeroPad", "ConstantPad", "ReflectionPad", "ReplicationPad", "CircularPad"])
    kind, count, _ = spatial(rng, shape, name)
    amounts = sizes(rng, 2 * count, rng.choice([0, -2]), 3)
    return kind(amounts, rng.uniform(-2, 2)) if name == "ConstantPad" else kind(amounts)


def upsample(rng, shape):
    count = len(shape) - 2
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}.get(count, [])
    mode = rng.choice(["nearest", "nearest-exact", "area", *smooth, *smooth])
    options = {"mode": mode, "align_corners": rng.choice([None, False, True]) if mode in smooth else None}
    if rng.random() < 0.3:
        return nn.Upsample(sizes(rng, count, 1, 14), **options)
    factors = [rng.choice([0.5, 0.7, 1, 1.1, 1.25, 1.5, 2, 2, 2.1, 2.3, 3]) for _ in range(count)]
    factor = tuple(factors) if coin(rng) else factors[0]
    if rng.random() < 0.1:
        return rng.choice([nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d])(scale_factor=factor)
    return nn.Upsample(scale_factor=factor, recompute_scale_factor=rng.choice([None, False, True]), **options)


def normalization(rng, shape):
    options = {"eps": rng.choice([1e-3, 0.1]), "affine": coin(rng), "track_running_stats": coin(rng)}
    last = shape[-rng.randint(1, len(shape)) :]
    response = rng.randint(1, 5), rng.uniform(0.1, 2), rng.uniform(0.3, 1), rng.uniform(1, 2)
    match rng.randrange(7):
        case 0:
            return rng.choice([getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d"), nn.SyncBatchNorm])(
                shape[1], **options
            )
        case 1:
            kind, _, channels = spatial(rng, shape, "InstanceNorm")
            return kind(channels, **options)
        case 2:
            return nn.GroupNorm(divisor_of(rng, shape[1]), shape[1], options["eps"], coin(rng))
        case 3:
            return nn.LayerNorm(last, options["eps"], coin(rng), coin(rng))
        case 4:
            return nn.RMSNorm(last, rng.choice([None, 0.1]), coin(rng))
        case 5:
            return nn.LocalResponseNorm(*response)
    return nn.CrossMapLRN2d(*response)


def activation(rng, shape):
    axis, number = rng.randrange(-len(shape), len(shape)), rng.uniform(0.1, 1.5)
    plain = """ReLU ReLU6 SELU SiLU Mish Sigmoid Tanh Tanhshrink Softsign LogSigmoid Hardsigmoid Hardswish Softmax2d
        Identity Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout"""
    with_options = [
        *[(kind, [number]) for kind in (nn.ELU, nn.CELU, nn.LeakyReLU, nn.Hardshrink, nn.Softshrink)],
        *[(kind, [rng.choice([axis, None])]) for kind in (nn.Softmax, nn.LogSoftmax, nn.Softmin)],
        (nn.GLU, [axis]),
        (nn.GELU, [rng.choice(["none", "tanh"])]),
        (nn.PReLU, [rng.choice([1, *shape[1:2]])]),
        (nn.RReLU, [0.05, number]),
        (nn.Hardtanh, [-number, 0.7]),
        (nn.Softplus, [2 * number, rng.choice([1, 20])]),
        (nn.Threshold, [number - 0.5, rng.uniform(-2, 2)]),
    ]
    kind, arguments = rng.choice([(getattr(nn, name), []) for name in plain.split()] + with_options)
    return kind(*arguments)


def rearrangement(rng, shape):
    axis = rng.randrange(-len(shape), len(shape))
    part = divisor_of(rng, shape[axis])
    match rng.randrange(5):
        case 0:
            return nn.Flatten(*rng.choice([(), (axis,), (0, axis), (1, axis)]))
        case 1:
            return nn.Unflatten(axis, (part, rng.choice([-1, shape[axis] // part])))
        case 2:
            return nn.PixelShuffle(rng.randint(1, 2))
        case 3:
            return nn.PixelUnshuffle(rng.randint(1, 3))
    return nn.ChannelShuffle(divisor_of(rng, shape[1]))


def patches(rng, shape):
    options = window(rng, 2) | {"dilation": sizes(rng, 2, 1, 2)}
    unfold = nn.Unfold(**options)
    return unfold if coin(rng) else nn.Sequential(unfold, nn.Fold(shape[-2:], **options))


def linear(rng, shape):
    return nn.Linear(shape[-1], rng.randint(1, 8), coin(rng))


def embedding(rng, shape):
    options = {"max_norm": rng.choice([None, 1.5]), "norm_type": rng.choice([1, 2, 3, INF])}
    options["padding_idx"] = rng.choice([None, 2, -1])
    if coin(rng):
        return nn.EmbeddingBag(VOCABULARY, 4, mode=rng.choice(["sum", "mean", "max"]), **options)
    return nn.Embedding(VOCABULARY, rng.randint(1, 6), **options)


def recurrent(rng, shape):
    name, hidden = rng.choice(["RNN", "GRU", "LSTM"]), rng.randint(2, 5)
    options = {"bias": coin(rng)} | ({"nonlinearity": rng.choice(["tanh", "relu"])} if name == "RNN" else {})
    if rng.random() < 0.3:
        return getattr(nn, f"{name}Cell")(shape[-1], hidden, **options)
    options |= {"proj_size": rng.randrange(hidden)} if name == "LSTM" else {}
    return getattr(nn, name)(
        shape[-1], hidden, rng.randint(1, 3), batch_first=coin(rng), bidirectional=coin(rng), **options
    )


def transformer(rng, shape):
    width = shape[-1]
    options = {"batch_first": coin(rng), "norm_first": coin(rng), "bias": coin(rng), "layer_norm_eps": 0.01}
    function = rng.choice(["relu", "gelu", nn.SiLU()])
    layer = nn.TransformerEncoderLayer(width, divisor_of(rng, width), 5, activation=function, **options)
    return layer if coin(rng) else nn.TransformerEncoder(layer, 2, rng.choice([None, nn.LayerNorm(width, 0.01)]))


MAKERS = [
    *[convolution, max_pool, average_pool, upsample, normalization, activation, rearrangement] * 3,
    *[padding, adaptive_pool] * 2,
    *[lp_pool, patches, linear, recurrent, transformer],
]
