"""The fields of Caffe's messages that we know: BVLC's, the SSD fork's, and a few that other forks add."""

from typing import NamedTuple

Enum = tuple[str, ...]  # each name at its number
Schema = dict[str, "Field"]


class Field(NamedTuple):
    number: int | None  # None where forks give the number other meanings, so that only the name counts
    kind: type | Enum | Schema | None  # None for a field that is passed over, since no result depends on it
    is_repeated: bool = False


def _schema(**fields: int | tuple[int | None, type | Enum | Schema | None] | Field) -> Schema:
    """A bare number stands for a field that is passed over."""
    return {name: Field(field, None) if isinstance(field, int) else Field(*field) for name, field in fields.items()}


def _many(number: int, kind: type | Schema) -> Field:
    return Field(number, kind, is_repeated=True)


_PHASE = ("TRAIN", "TEST")
_POOL = ("MAX", "AVE", "STOCHASTIC")
_SHAPE = _schema(dim=_many(1, int))
_RULE = _schema(phase=(1, _PHASE), min_level=(2, int), max_level=(3, int), stage=_many(4, str), not_stage=_many(5, str))
_AFFINE_INPUT = _schema(base=(1, float), scale=(2, float), shift=(3, float))

# Each block of settings: its numbers in a current layer and in a V1 layer, the types that read it, and its fields.
# fmt: off
BLOCKS: dict[str, tuple[int | None, int | None, tuple[str, ...], Schema]] = {
    "argmax_param": (103, 23, ("ArgMax",), _schema(out_max_val=(1, bool), top_k=(2, int), axis=(3, int))),
    "batch_norm_param": (139, None, ("BatchNorm",), _schema(
        use_global_stats=(1, bool), moving_average_fraction=2, eps=(3, float))),
    "bias_param": (141, None, ("Bias",), _schema(axis=(1, int), num_axes=(2, int), filler=3)),
    "clip_param": (None, None, ("Clip",), _schema(min=(1, float), max=(2, float))),
    "concat_param": (104, 9, ("Concat",), _schema(concat_dim=(1, int), axis=(2, int))),
    "convolution_param": (106, 10, ("Convolution", "Deconvolution"), _schema(
        num_output=(1, int), bias_term=(2, bool), pad=_many(3, int), kernel_size=_many(4, int), group=(5, int),
        stride=_many(6, int), weight_filler=7, bias_filler=8, pad_h=(9, int), pad_w=(10, int), kernel_h=(11, int),
        kernel_w=(12, int), stride_h=(13, int), stride_w=(14, int), engine=15, axis=(16, int), force_nd_im2col=17,
        dilation=_many(18, int))),
    "crop_param": (144, None, ("Crop",), _schema(axis=(1, int), offset=_many(2, int))),
    "detection_output_param": (204, None, ("DetectionOutput",), _schema(
        num_classes=(1, int), share_location=(2, bool), background_label_id=(3, int),
        nms_param=(4, _schema(nms_threshold=(1, float), top_k=(2, int), eta=(3, float))), save_output_param=5,
        code_type=(6, ("", "CORNER", "CENTER_SIZE", "CORNER_SIZE")), keep_top_k=(7, int),
        variance_encoded_in_target=(8, bool), confidence_threshold=(9, float), visualize=10, visualize_threshold=11,
        save_file=12, clip=(None, bool))),
    "dropout_param": (108, 12, ("Dropout",), _schema(dropout_ratio=(1, float))),
    "dummy_data_param": (109, 26, ("DummyData",), _schema(
        data_filler=1, num=_many(2, int), channels=_many(3, int), height=_many(4, int), width=_many(5, int),
        shape=_many(6, _SHAPE))),
    "eltwise_param": (110, 24, ("Eltwise",), _schema(
        operation=(1, ("PROD", "SUM", "MAX")), coeff=_many(2, float), stable_prod_grad=3)),
    "elu_param": (140, None, ("ELU",), _schema(alpha=(1, float))),
    "embed_param": (137, None, ("Embed",), _schema(
        num_output=(1, int), input_dim=(2, int), bias_term=(3, bool), weight_filler=4, bias_filler=5)),
    "exp_param": (111, 41, ("Exp",), _AFFINE_INPUT),
    "flatten_param": (135, None, ("Flatten",), _schema(axis=(1, int), end_axis=(2, int))),
    "inner_product_param": (117, 17, ("InnerProduct",), _schema(
        num_output=(1, int), bias_term=(2, bool), weight_filler=3, bias_filler=4, axis=(5, int), transpose=(6, bool))),
    "input_param": (143, None, ("Input",), _schema(shape=_many(1, _SHAPE))),
    "interp_param": (None, None, ("Interp",), _schema(
        height=(1, int), width=(2, int), zoom_factor=(3, int), shrink_factor=(4, int), pad_beg=(5, int),
        pad_end=(6, int))),
    "log_param": (134, None, ("Log",), _AFFINE_INPUT),
    "lrn_param": (118, 18, ("LRN",), _schema(
        local_size=(1, int), alpha=(2, float), beta=(3, float), norm_region=(4, ("ACROSS_CHANNELS", "WITHIN_CHANNEL")),
        k=(5, float), engine=6)),
    "memory_data_param": (119, 22, ("MemoryData",), _schema(
        batch_size=(1, int), channels=(2, int), height=(3, int), width=(4, int))),
    "mvn_param": (120, 34, ("MVN",), _schema(normalize_variance=(1, bool), across_channels=(2, bool), eps=(3, float))),
    "norm_param": (206, None, ("Normalize",), _schema(
        across_spatial=(1, bool), scale_filler=2, channel_shared=(3, bool), eps=(4, float))),
    "permute_param": (202, None, ("Permute",), _schema(order=_many(1, int))),
    "pooling_param": (121, 19, ("Pooling",), _schema(
        pool=(1, _POOL), kernel_size=(2, int), stride=(3, int), pad=(4, int), kernel_h=(5, int), kernel_w=(6, int),
        stride_h=(7, int), stride_w=(8, int), pad_h=(9, int), pad_w=(10, int), engine=11, global_pooling=(12, bool),
        round_mode=(None, ("CEIL", "FLOOR")), ceil_mode=(None, bool))),
    "power_param": (122, 21, ("Power",), _schema(power=(1, float), scale=(2, float), shift=(3, float))),
    "prelu_param": (131, None, ("PReLU",), _schema(filler=1, channel_shared=(2, bool))),
    "prior_box_param": (203, None, ("PriorBox",), _schema(
        min_size=_many(1, float), max_size=_many(2, float), aspect_ratio=_many(3, float), flip=(4, bool),
        clip=(5, bool), variance=_many(6, float), img_size=(7, int), img_h=(8, int), img_w=(9, int), step=(10, float),
        step_h=(11, float), step_w=(12, float), offset=(13, float))),
    "python_param": (130, None, ("Python",), _schema(module=(1, str), layer=(2, str), param_str=(3, str))),
    "reduction_param": (136, None, ("Reduction",), _schema(
        operation=(1, ("", "SUM", "ASUM", "SUMSQ", "MEAN")), axis=(2, int), coeff=(3, float))),
    "relu_param": (123, 30, ("ReLU",), _schema(negative_slope=(1, float), engine=2)),
    "reshape_param": (133, None, ("Reshape",), _schema(shape=(1, _SHAPE), axis=(2, int), num_axes=(3, int))),
    "scale_param": (142, None, ("Scale",), _schema(
        axis=(1, int), num_axes=(2, int), filler=3, bias_term=(4, bool), bias_filler=5)),
    "sigmoid_param": (124, 38, ("Sigmoid",), _schema(engine=1)),
    "slice_param": (126, 31, ("Slice",), _schema(slice_dim=(1, int), slice_point=_many(2, int), axis=(3, int))),
    "softmax_param": (125, 39, ("Softmax",), _schema(engine=1, axis=(2, int))),
    "spp_param": (132, None, ("SPP",), _schema(pyramid_height=(1, int), pool=(2, _POOL), engine=6)),
    "swish_param": (None, None, ("Swish",), _schema(beta=(1, float))),
    "tanh_param": (127, 37, ("TanH",), _schema(engine=1)),
    "threshold_param": (128, 25, ("Threshold",), _schema(threshold=(1, float))),
    "tile_param": (138, None, ("Tile",), _schema(axis=(1, int), tiles=(2, int))),
}
# The current name of each V1 type, at its number.
V1_TYPES = {
    "NONE": "", "ACCURACY": "Accuracy", "BNLL": "BNLL", "CONCAT": "Concat", "CONVOLUTION": "Convolution",
    "DATA": "Data", "DROPOUT": "Dropout", "EUCLIDEAN_LOSS": "EuclideanLoss", "FLATTEN": "Flatten",
    "HDF5_DATA": "HDF5Data", "HDF5_OUTPUT": "HDF5Output", "IM2COL": "Im2col", "IMAGE_DATA": "ImageData",
    "INFOGAIN_LOSS": "InfogainLoss", "INNER_PRODUCT": "InnerProduct", "LRN": "LRN",
    "MULTINOMIAL_LOGISTIC_LOSS": "MultinomialLogisticLoss", "POOLING": "Pooling", "RELU": "ReLU", "SIGMOID": "Sigmoid",
    "SOFTMAX": "Softmax", "SOFTMAX_LOSS": "SoftmaxWithLoss", "SPLIT": "Split", "TANH": "TanH",
    "WINDOW_DATA": "WindowData", "ELTWISE": "Eltwise", "POWER": "Power",
    "SIGMOID_CROSS_ENTROPY_LOSS": "SigmoidCrossEntropyLoss", "HINGE_LOSS": "HingeLoss", "MEMORY_DATA": "MemoryData",
    "ARGMAX": "ArgMax", "THRESHOLD": "Threshold", "DUMMY_DATA": "DummyData", "SLICE": "Slice", "MVN": "MVN",
    "ABSVAL": "AbsVal", "SILENCE": "Silence", "CONTRASTIVE_LOSS": "ContrastiveLoss", "EXP": "Exp",
    "DECONVOLUTION": "Deconvolution",
}
_TRANSFORM = _schema(
    scale=(1, float), mirror=2, crop_size=(3, int), mean_file=(4, str), mean_value=_many(5, float), force_color=6,
    force_gray=7)
_LAYER = _schema(
    name=(1, str), type=(2, str), bottom=_many(3, str), top=_many(4, str), loss_weight=_many(5, float),
    param=_many(6, _schema(name=(1, str), share_mode=2, lr_mult=(3, float), decay_mult=(4, float))),
    blobs=_many(7, bytes), include=_many(8, _RULE), exclude=_many(9, _RULE), phase=(10, _PHASE), propagate_down=11,
    transform_param=(100, _TRANSFORM),
    **{name: (number, fields) for name, (number, _, _, fields) in BLOCKS.items()})
_V1_LAYER = _schema(
    bottom=_many(2, str), top=_many(3, str), name=(4, str), type=(5, tuple(V1_TYPES)), blobs=_many(6, bytes),
    blobs_lr=_many(7, float), weight_decay=8, include=_many(32, _RULE), exclude=_many(33, _RULE),
    loss_weight=_many(35, float), transform_param=(36, _TRANSFORM), param=_many(1001, str), blob_share_mode=1002,
    layer=(1, _schema(name=(1, str), type=(2, str), blobs=_many(50, bytes))),
    **{name: (number, fields) for name, (_, number, _, fields) in BLOCKS.items()})
NET = _schema(
    name=(1, str), layers=_many(2, _V1_LAYER), input=_many(3, str), input_dim=_many(4, int), force_backward=5,
    state=(6, _schema(phase=1, level=(2, int), stage=_many(3, str))), debug_info=7, input_shape=_many(8, _SHAPE),
    layer=_many(100, _LAYER))
# fmt: on
