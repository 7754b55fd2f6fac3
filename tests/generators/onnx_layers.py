"""Rewrites the list of layers in docs/onnx.md: python -m tests.generators.onnx_layers"""

import textwrap
from pathlib import Path

from nnconvert._frontends.keras import OPERATOR_NAMES
from nnconvert._frontends.keras.activations import NAMES
from nnconvert._frontends.lower import supported_layers

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
MARK = "<!-- Written by tests/generators/onnx_layers.py from here on. -->\n"
TITLES = {
    "pytorch": "PyTorch",
    "torch7": "Torch7",
    "bigdl": "BigDL",
    "keras": "Keras",
    "caffe": "Caffe",
    "darknet": "Darknet",
}


def short(name):
    """Only packages that tell layers apart are kept."""
    return name.rpartition(".")[2] if name.startswith(("torch.nn.", "nn.", "com.")) else name


def current_page():
    lists = {TITLES[framework]: names for framework, names in supported_layers().items()}
    lists |= {"Keras's activations": NAMES, "Keras's and TensorFlow's operators": OPERATOR_NAMES}
    sections = [
        f"\n### {title}\n\n{textwrap.fill(', '.join(sorted(set(map(short, names)))), 120)}\n"
        for title, names in lists.items()
    ]
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8", newline="\n")
