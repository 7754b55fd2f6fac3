"""The classes whose forward pass is known, by their full names."""

from collections.abc import Callable

from nnconvert._frontends.pytorch import activations, norms, reshaping, sequences, transformer, windows
from nnconvert._frontends.pytorch.stored import Lowering, Stored
from nnconvert._frontends.walk import Walk
from nnconvert._layers.value import Data

NN = "torch.nn.modules."
ENCODER = f"{NN}transformer.TransformerEncoder"
ENCODER_LAYER = f"{NN}transformer.TransformerEncoderLayer"
ATTENTION = f"{NN}activation.MultiheadAttention"
WRAPPERS = ("torch.nn.parallel.data_parallel.DataParallel", "torch.nn.parallel.distributed.DistributedDataParallel")

# A pickle does not show whether a subclass overrides `forward`. These do not.
_TORCHVISION_SEQUENTIALS = (
    *("ops.misc.ConvNormActivation", "ops.misc.Conv2dNormActivation", "ops.misc.Conv3dNormActivation", "ops.misc.MLP"),
    *("models.densenet._Transition", "models.vision_transformer.MLPBlock"),
    *("models.regnet.SimpleStemIN", "models.regnet.BottleneckTransform", "models.regnet.AnyStage"),
    *("models.detection.faster_rcnn.FastRCNNConvFCHead", "models.detection.keypoint_rcnn.KeypointRCNNHeads"),
    *("models.detection.mask_rcnn.MaskRCNNHeads", "models.detection.mask_rcnn.MaskRCNNPredictor"),
    *("models.segmentation.fcn.FCNHead", "models.segmentation.deeplabv3.DeepLabHead"),
    *("models.segmentation.deeplabv3.ASPPConv", "models.video.s3d.TemporalSeparableConv"),
    *("models.video.resnet.Conv2Plus1D", "models.video.resnet.BasicStem", "models.video.resnet.R2Plus1dStem"),
)
SEQUENTIALS = (f"{NN}container.Sequential", *(f"torchvision.{name}" for name in _TORCHVISION_SEQUENTIALS))

CONTAINERS: dict[str, Callable[[Walk, Stored, Data], Data]] = {
    **dict.fromkeys(SEQUENTIALS, lambda walk, layer, data: walk.run_children(layer.module, data)),
    **dict.fromkeys(WRAPPERS, lambda walk, layer, data: walk.run("module", layer.child("module"), data)),
    f"{NN}linear.Identity": lambda walk, layer, data: data,
    ENCODER: transformer.encoder,
    ENCODER_LAYER: transformer.encoder_layer,
}
LAYERS: dict[str, Lowering] = {
    NN + name: lowering
    for table in (activations.LAYERS, norms.LAYERS, reshaping.LAYERS, sequences.LAYERS, windows.LAYERS)
    for name, lowering in table.items()
} | {ATTENTION: transformer.self_attention}
