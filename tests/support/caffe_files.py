"""Small Caffe nets for the tests, as text and in protobuf's wire format."""

import struct

import numpy as np

from nnconvert._formats.parsing.wire import field_header, varint
from tests.generators.caffe_layers import prototxt


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return field_header(number, len(data)) + data


def blob(values):
    values = np.asarray(values, "<f4")
    return field(5, values.tobytes()) + field(7, field(1, b"".join(map(varint, values.shape))))


def saved_layer(name, kind="Convolution", blobs=(), bottom="data", more=b""):
    links = field(3, bottom) if bottom else b""
    arrays = b"".join(field(7, blob(values)) for values in blobs)
    return field(100, field(1, name) + field(2, kind) + links + field(4, name) + arrays + more)


def write_net(folder, shape, layers, name="net", **weights):
    """A prototxt of `layers`, and a caffemodel with `weights`, each a layer's list of blobs. Gives the latter."""
    (folder / f"{name}.prototxt").write_text(prototxt(shape, layers))
    saved = [saved_layer("data", "Input", bottom=None), *(saved_layer(n, blobs=blobs) for n, blobs in weights.items())]
    (folder / f"{name}.caffemodel").write_bytes(b"".join(saved))
    return folder / f"{name}.caffemodel"
