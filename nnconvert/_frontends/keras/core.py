"""Dense layers, embeddings, masking, and the layers that do nothing once a model is trained."""

from dataclasses import replace

from nnconvert._frontends.keras.activations import activate
from nnconvert._frontends.keras.settings import CallRule, KerasSettings, Rule
from nnconvert._layers import channels_last, dense, expect, masked_steps, products
from nnconvert._layers.arithmetic import add, compare, multiply, reduce, where
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32, INT64

DROPOUTS = """Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout GaussianDropout GaussianNoise
    ActivityRegularization"""
_AUGMENTATIONS = """RandomFlip RandomRotation RandomZoom RandomTranslation RandomContrast RandomBrightness RandomHeight
    RandomWidth RandomHue RandomSaturation RandomShear RandomSharpness RandomColorJitter RandomGrayscale RandomErasing
    RandomGaussianBlur RandomPerspective RandomColorDegeneration RandomElasticTransform"""


def _dense(layer: KerasSettings, x: Value) -> Value:
    units, kernel = layer.count("units"), layer.weight("kernel")
    expect.weight_shape(layer.b, kernel, "kernel", (*kernel.shape[:1], units))
    return activate(layer, dense.project(layer.b, x, kernel, layer.bias(units)))


def _einsum_dense(layer: KerasSettings, x: Value) -> Value:
    b = layer.b
    layer.ignore("output_shape")  # the kernel's shape shows it
    y = products.einsum(b, str(layer.get("equation")), [x, b.weight(layer.weight("kernel"), "kernel")])
    return activate(layer, add(b, y, b.weight(layer.weight("bias"), "bias")) if layer.get("bias_axes") else y)


def _embedding(layer: KerasSettings) -> Value:
    """An input that is declared as floats stays so, and holds whole numbers."""
    b, x, count = layer.b, layer.input(), layer.count("input_dim")
    table = layer.weight("embeddings", (count, layer.count("output_dim")))
    if any(x.element is each.element for each in b.inputs):
        x.element.dtype = x.element.dtype or FLOAT32
        x.element.index_range = 0, min(count - 1, x.element.index_range[1] if x.element.index_range else count)
    if x.rank == 2:
        expect.name_axes(x.shape[1:], ["length"])
    indices = b.cast(x, INT64)
    mask = where(b, compare(b, "Equal", indices, 0, INT64), 0, 1) if layer.flag("mask_zero") else None
    return replace(dense.lookup(b, indices, table), mask=mask)


def _masking(layer: KerasSettings) -> Value:
    b, x = layer.b, layer.floats(layer.input())
    mask = reduce(b, "Max", where(b, compare(b, "Equal", x, layer.number("mask_value", 0)), 0, 1), [-1])
    return replace(masked_steps.blend(b, mask, x, 0), mask=mask)


def unchanged(layer: KerasSettings, x: Value) -> Value:
    layer.refuse_training()
    layer.ignore(*layer.values)
    return x


def _layer_scale(layer: KerasSettings, x: Value) -> Value:
    b, gamma = layer.b, layer.weight("gamma", (layer.count("projection_dim"),))
    layer.number("init_values")  # a class of the same name that is not ConvNeXt's has other settings
    return channels_last.elementwise(b, [x, b.weight(gamma, "gamma")], lambda x, gains: multiply(b, x, gains))


def _stochastic_depth(layer: KerasSettings, x: Value) -> Value:
    layer.number("drop_path_rate")
    layer.refuse_training()
    return x


def _scaled_sum(layer: KerasSettings) -> Value:
    b, parts = layer.b, expect.tensors(layer.b, tuple(layer.inputs()), 2)[:2]
    return channels_last.elementwise(b, parts, lambda x, y: add(b, x, multiply(b, y, layer.number("scale"))))


LAYERS: dict[str, Rule] = {
    "Dense": _dense,
    "EinsumDense": _einsum_dense,
    **dict.fromkeys(["Identity", *DROPOUTS.split(), *_AUGMENTATIONS.split()], unchanged),
    # These three are defined in keras.applications.
    "LayerScale": _layer_scale,
    "StochasticDepth": _stochastic_depth,
}
CALLS: dict[str, CallRule] = {"Embedding": _embedding, "Masking": _masking, "CustomScaleLayer": _scaled_sum}
