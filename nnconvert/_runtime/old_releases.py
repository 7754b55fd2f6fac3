"""Sets up a module from an older PyTorch so that today's computes what its own release did."""

from collections.abc import Collection

from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from nnconvert._model.module import Module

# Settings that came later, with the value that means "as before".
_LATER_SETTINGS: dict[type[nn.Module], dict[str, object]] = {
    _ConvNd: {"padding_mode": "zeros", "bias": None},
    _BatchNorm: {"track_running_stats": True, "num_batches_tracked": None},
    nn.Linear: {"bias": None},
    nn.LayerNorm: {"bias": None},
    nn.AvgPool2d: {"divisor_override": None},
    nn.AvgPool3d: {"divisor_override": None, "padding": 0, "ceil_mode": False, "count_include_pad": True},
    nn.Softmax: {"dim": None},
    nn.Softmin: {"dim": None},
    nn.LogSoftmax: {"dim": None},
    nn.GELU: {"approximate": "none"},
    nn.Hardswish: {"inplace": False},
    nn.Hardsigmoid: {"inplace": False},
    nn.Embedding: {"sparse": False},
    nn.EmbeddingBag: {"sparse": False, "include_last_offset": False, "padding_idx": None},
    nn.RNNBase: {"proj_size": 0},
    nn.UpsamplingNearest2d: {"mode": "nearest"},
    nn.UpsamplingBilinear2d: {"mode": "bilinear"},
    nn.MultiheadAttention: {"batch_first": False, "_qkv_same_embed_dim": True},
    nn.TransformerEncoderLayer: {"norm_first": False, "activation": functional.relu, "activation_relu_or_gelu": 0},
}
_SINCE_1_6 = "_non_persistent_buffers_set"


def bring_tree_up_to_date(model: nn.Module, stored: Module) -> None:
    """For a model that torch unpickled, which fills in some missing settings wrongly and others not at all."""
    loaded = dict(model.named_modules())
    for name, module in stored.named_modules():
        if name in loaded and module.class_name.startswith("torch.nn.modules.") and module.framework == "pytorch":
            bring_up_to_date(loaded[name], module.attributes.keys())


def bring_up_to_date(module: nn.Module, stored: Collection[str]) -> None:
    """`stored` names the attributes that the file has, which tell its release."""
    for kind, settings in _LATER_SETTINGS.items():
        if isinstance(module, kind):
            vars(module).update({name: value for name, value in settings.items() if not hasattr(module, name)})
    if isinstance(module, nn.Upsample):
        _upsample(module, stored)
    elif isinstance(module, _ConvNd) and "_reversed_padding_repeated_twice" not in stored:
        _padded_convolution(module)
    elif isinstance(module, nn.RNNBase):
        module._flat_weights_names = [name for names in module._all_weights for name in names]
        module._init_flat_weights()


def _upsample(module: nn.Upsample, stored: Collection[str]) -> None:
    if vars(module).get("size") == (None, None):
        module.size = None
    if "align_corners" not in stored:  # until 0.4 the corners were always aligned
        module.align_corners = None if module.mode == "nearest" else True
    if "recompute_scale_factor" not in stored:  # until 1.6 the ratio of the sizes replaced the given factor
        module.recompute_scale_factor = True if module.size is None and _SINCE_1_6 not in stored else None


def _padded_convolution(module: _ConvNd) -> None:
    """Until 1.5 circular padding was shared between the two sides, and a padding of 1 added nothing."""
    halves = [((size + 1) // 2, size // 2) if size != 1 else (0, 0) for size in reversed(vars(module)["padding"])]
    module._reversed_padding_repeated_twice = getattr(module, "_padding_repeated_twice", [n for h in halves for n in h])
