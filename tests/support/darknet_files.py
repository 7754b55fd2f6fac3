"""Small Darknet nets for the tests."""

import struct

import numpy as np

from tests.generators.darknet_layers import cfg_text


def write_net(folder, sections, floats=0, size=(4, 4)):
    """A cfg for images of three channels, and a file of so many weights. Gives the latter."""
    (folder / "net.cfg").write_text(cfg_text(size, sections))
    values = np.random.default_rng(0).uniform(0.5, 1, floats).astype("<f4")
    (folder / "net.weights").write_bytes(struct.pack("<3iq", 0, 2, 5, 0) + values.tobytes())
    return folder / "net.weights"
