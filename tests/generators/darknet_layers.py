"""Writes fixtures/darknet-layers/ with AlexeyAB's Darknet: python -m tests.generators.darknet_layers PROGRAM

PROGRAM is darknet_layers.c, which calls Darknet's library.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support.cases import FIXTURES

ANCHORS = "anchors=2,3,4,5,7,4,9,11"
NORMALIZED = "convolutional filters=4 size=3 pad=1 batch_normalize=1"
SMOOTH = ("loggy", "hardtan", "relie", "ramp", "selu", "gelu", "hard_mish")
# Each net's height and width, and its sections. A route of many layers makes them all count.
NETS = {
    "activations": (
        (5, 4),
        ["convolutional filters=3 activation=linear", "upsample stride=1 scale=6"]
        + [line for name in SMOOTH for line in ("route layers=1", f"convolutional filters=2 activation={name}")]
        + ["route layers=" + ",".join(str(3 + 2 * index) for index in range(len(SMOOTH)))],
    ),
    "windows": (
        (22, 27),
        [
            "crop crop_height=19 crop_width=22",
            "convolutional filters=4 size=3 pad=1 stride_x=2 stride_y=1 activation=leaky",
            f"{NORMALIZED} dilation=2 activation=swish",
            "convolutional filters=4 size=3 pad=1 batch_normalize=1 share_index=2 activation=linear",
            "maxpool size=3 stride_x=1 stride_y=2",
            "local_avgpool size=4 stride=1",
            "maxpool size=2 stride=1 padding=0",
            "batchnorm",
            "activation activation=elu",
        ],
    ),
    "branches": (
        (8, 12),
        [
            f"{NORMALIZED} activation=mish",
            "convolutional filters=6 activation=leaky",
            "shortcut from=-2 activation=leaky",
            "convolutional filters=4 activation=linear",
            "shortcut from=-2,-4 activation=linear",
            "convolutional filters=1",
            "scale_channels from=-2 scale_wh=1",
            "route layers=-1,1 groups=2 group_id=1",
            "reorg3d stride=2",
            "reorg stride=2",
        ],
    ),
    "classifier": (
        (6, 5),
        [
            f"{NORMALIZED} activation=relu",
            "connected output=5 batch_normalize=1 activation=leaky",
            "dropout probability=.5",
            "convolutional filters=6 activation=linear",
            "avgpool",
            "softmax groups=2 temperature=0.3",
            "cost type=sse",
        ],
    ),
    "new-coords": (
        (8, 12),
        [
            f"{NORMALIZED} stride=2 activation=swish",
            "convolutional filters=14 activation=logistic",
            f"yolo mask=3,1 {ANCHORS} num=4 classes=2 scale_x_y=2.0 new_coords=1",
            "route layers=0",
            "convolutional filters=24 stride=2 activation=linear",
            f"yolo {ANCHORS} num=4 classes=1 scale_x_y=1.1",
        ],
    ),
}


def cfg_text(size, sections):
    sections = ["net height={} width={} channels=3".format(*size), *sections]
    return "\n".join(f"[{kind}]\n" + "".join(f"{o}\n" for o in options) for kind, *options in map(str.split, sections))


def record(program, cfg, weights):
    """Writes `weights`, and gives the arrays of a forward pass."""
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run([program, cfg, weights, Path(scratch, "record")], capture_output=True, check=True)
        values = np.fromfile(Path(scratch, "record"), "<f4")
    shapes = [list(map(int, line.split()[1:])) for line in done.stdout.splitlines() if line.startswith(b"shape")]
    parts = np.split(values, np.cumsum(list(map(math.prod, shapes)))[:-1])
    first, *outputs = map(np.reshape, parts, shapes)
    return {"input0": first} | {f"output{index}": output for index, output in enumerate(outputs)}


def main(program):
    for name, (size, sections) in NETS.items():
        folder = FIXTURES / "darknet-layers" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.cfg").write_text(cfg_text(size, sections))
        np.savez(folder / "io.npz", **record(program, folder / "model.cfg", folder / "model.weights"))
        facts = {"file": "model.weights", "written_by": "Darknet (AlexeyAB 59596d78), CPU", "io": "io.npz"}
        (folder / "case.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
