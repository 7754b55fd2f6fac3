"""Adds the layers of Caffe's forks to fixtures/caffe-layers/, as OpenCV 4 runs them (opencv-python-headless<5):

python -m tests.generators.opencv_layers

These nets have no weights, so each gets the caffemodel of another case, whose blobs it leaves unused.
"""

import json
import shutil

import numpy as np

from tests.generators.caffe_layers import FOLDER, layer, pool, prototxt

PRIORS = (
    "min_size: 3 max_size: 6 aspect_ratio: 2 aspect_ratio: 0.5 clip: false " + "variance: .1 " * 2 + "variance: .2 " * 2
)


def detector(name, settings, background=0):
    common = f"num_classes: 3 share_location: true background_label_id: {background} confidence_threshold: 0.4"
    return layer("DetectionOutput", name, "offsets scores priors", "detection_output", f"{common} {settings}")


NETS = {
    "fork-windows": (
        (1, 2, 8, 11),
        [
            pool("floor", "kernel_size: 3 stride: 2 ceil_mode: false"),
            layer("Interp", "zoomed", "floor", "interp", "height: 5 width: 13"),
            layer("Permute", "permuted", "data", "permute", "order: 3 order: 1 order: 0 order: 2"),
            layer("PriorBox", "priors", "floor data", "prior_box", f"{PRIORS} flip: false step_h: 2 step_w: 3"),
        ],
    ),
    "detections": (
        (1, 28, 4, 5),
        [
            layer("PriorBox", "priors", "data data", "prior_box", PRIORS),
            layer("Slice", "parts", "data", "slice", "slice_point: 16", "first second"),
            layer("Flatten", "offsets", "first"),
            layer("Sigmoid", "sigmoid", "second"),
            layer("Flatten", "scores", "sigmoid"),
            detector("few", "code_type: CENTER_SIZE keep_top_k: 9 nms_param { nms_threshold: 0.3 top_k: 20 }"),
            detector("clipped", "code_type: CENTER_SIZE keep_top_k: 200 clip: 1 nms_param { nms_threshold: 0.2 }"),
            detector("corners", "code_type: CORNER keep_top_k: 200 nms_param { nms_threshold: 0.5 top_k: 6 }"),
            detector(
                "last_is_background",
                "code_type: CENTER_SIZE keep_top_k: 200 nms_param { nms_threshold: 0.1 }",
                background=2,
            ),
        ],
    ),
}
OUTPUTS = {
    "fork-windows": ["zoomed", "permuted", "priors"],
    "detections": ["few", "clipped", "corners", "last_is_background"],
}


def in_caffes_order(rows):
    """OpenCV pads its detections with rows of zeros."""
    rows = rows[0, 0][rows[0, 0, :, 2] > 0]
    return rows[np.lexsort((-rows[:, 2], rows[:, 1], rows[:, 0]))][None, None]


def main():
    import cv2

    for case, (shape, layers) in NETS.items():
        folder = FOLDER / case
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.prototxt").write_text(prototxt(shape, layers))
        shutil.copyfile(FOLDER / "v1-prototxt" / "model.caffemodel", folder / "model.caffemodel")
        net = cv2.dnn.readNetFromCaffe(str(folder / "model.prototxt"))
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        net.setInput(x)
        outputs = net.forward(OUTPUTS[case])
        outputs = map(in_caffes_order, outputs) if case == "detections" else outputs
        np.savez_compressed(folder / "io.npz", input0=x, **{f"output{n}": y for n, y in enumerate(outputs)})
        facts = {"file": "model.caffemodel", "written_by": f"OpenCV {cv2.__version__}", "output_names": OUTPUTS[case]}
        (folder / "case.json").write_text(json.dumps({**facts, "io": "io.npz"}) + "\n")


if __name__ == "__main__":
    main()
