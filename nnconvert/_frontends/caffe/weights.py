"""How Caffe's blobs differ from torch.nn's tensors. See facts.py."""

import struct
from collections.abc import Iterator

from nnconvert._frontends.facts import LayerRole, TorchForm
from nnconvert._model.dtype import FLOAT32, INT64
from nnconvert._model.layout import Layout, permuted, unmoved
from nnconvert._model.module import Module, join
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor

LAYER_ROLES: dict[str, LayerRole] = {"Embed": "embedding", "Scale": "norm", "Normalize": "other"}


def running_statistic(total: Tensor, factor: Tensor) -> Tensor:
    """A BatchNorm's mean or variance: its stored sum over its scale factor, or zero where that is zero."""

    def produce() -> Iterator[Bytes]:
        from nnconvert._model.arrays import array_bytes, to_array

        divisor = float(to_array(factor).item())
        yield array_bytes((to_array(total).astype("float64") * (1 / divisor if divisor else 0)).astype("float32"))

    return Tensor.computed(FLOAT32, total.shape, produce)


def stored_layouts(root: Module) -> dict[str, Layout]:
    """Old files pad every blob to four axes, and an InnerProduct may hold its transpose."""
    layouts = {}
    for path, layer in root.named_modules():
        weight = layer.parameters.get("weight")
        if (
            weight
            and layer.type in ("InnerProduct", "Embed")
            and weight.shape[:-2] in ((), (1, 1))
            and len(weight.shape) > 1
        ):
            matrix = weight.shape[-2:]
            layouts[join(path, "weight")] = (
                permuted(matrix, (1, 0)) if layer.attributes.get("transpose") else unmoved(matrix)
            )
        elif weight and layer.type in ("PReLU", "Scale", "Normalize") and weight.numel == max(weight.shape, default=1):
            layouts[join(path, "weight")] = unmoved((weight.numel,))
    return layouts


def torch_forms(root: Module) -> dict[str, TorchForm]:
    """A BatchNorm and the Scale that follows it are one layer in torch.nn, which holds no sums."""
    forms = {}
    for path, layer in root.named_modules():
        factor = layer.buffers.get("scale_factor")
        if factor and factor.numel == 1:
            for leaf, name in (("mean_sum", "running_mean"), ("variance_sum", "running_var")):
                forms[join(path, leaf)] = TorchForm(join(path, name), running_statistic(layer.buffers[leaf], factor))
            forms[join(path, "scale_factor")] = TorchForm(join(path, "num_batches_tracked"), _batch_count(factor))
    steps = root.steps or ()
    for step in steps:
        source = steps[step.inputs[0]].child if step.child and len(step.inputs) == 1 else None
        if (
            step.child
            and source
            and (root.children[source].type, root.children[step.child].type) == ("BatchNorm", "Scale")
        ):
            tensors = root.children[step.child].parameters
            forms |= {join(step.child, leaf): TorchForm(join(source, leaf), tensors[leaf]) for leaf in tensors}
    return forms


def _batch_count(factor: Tensor) -> Tensor:
    """The scale factor counts batches, the older ones for less."""

    def produce() -> Iterator[Bytes]:
        from nnconvert._model.arrays import to_array

        count = to_array(factor).item()
        yield struct.pack("<q", round(count) if abs(count) < 1 << 62 else 0)

    return Tensor.computed(INT64, (), produce)
