"""PyTorch classes that only run their children, one after another."""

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
SEQUENTIALS = ("torch.nn.modules.container.Sequential", *(f"torchvision.{name}" for name in _TORCHVISION_SEQUENTIALS))
