"""Exports one model of each keras.applications family, with random weights, from a .keras and from an .h5 file.

    python -m tests.benchmarks.keras_applications [NAME ...]

Each export is compared with the model that was saved. Exits 1 if one differs.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import nnconvert
from nnconvert._runtime.session import Session
from tests.support.keras_files import import_keras, predicted

SIDES = {
    **dict.fromkeys(("VGG16", "ResNet50", "DenseNet121", "NASNetMobile", "ConvNeXtTiny"), 48),
    **dict.fromkeys(("MobileNet", "MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "EfficientNetV2B0"), 64),
    **dict.fromkeys(("InceptionV3", "InceptionResNetV2", "Xception"), 107),
}
TOLERANCE = 2e-4


def calibrated(keras, name, images):
    """With the statistics of `images` in its batch norms, and gains that let every branch count."""
    model = getattr(keras.applications, name)(
        weights=None, input_shape=images.shape[1:], classes=10, classifier_activation=None
    )
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1 and weight.trainable:
            weight.assign(rng.normal(0 if weight.name in ("bias", "beta") else 0.7, 0.1, weight.shape).astype("f"))
    for layer in model.layers:
        layer.momentum = 0.0
    model(images, training=True)
    return model


def main(names):
    keras, failed = import_keras(), False
    for name in names or SIDES:
        images = np.random.default_rng(1).normal(size=(10, SIDES[name], SIDES[name], 3)).astype("f")
        model = calibrated(keras, name, images[2:])
        (wanted,) = predicted(model, [images[:2]])
        scale = np.abs(wanted).max()
        for suffix in ("keras", "h5"):
            with tempfile.TemporaryDirectory() as folder:
                model.save(Path(folder, f"m.{suffix}"))
                result = nnconvert.export(Path(folder, f"m.{suffix}"), Path(folder, "m.onnx"))
                error = np.abs(Session(result.files[0]).run([images[:2]])[0] - wanted).max() / scale
                transposes = [node.op_type for node in onnx.load(result.files[0]).graph.node].count("Transpose")
            failed |= not error < TOLERANCE
            print(
                f"{name}.{suffix}: error {error:.1e}, two inputs differ by {np.ptp(wanted, axis=0).max() / scale:.1e}, "
                f"{transposes} transposes, {result.proof.wording}",
                *result.notes,
                flush=True,
            )
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
