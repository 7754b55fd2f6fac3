"""Writes Torch7 files, for the cases that no fixture has, and runs their exports."""

import struct

import numpy as np
import onnxruntime

from nnconvert._formats.open import open_checkpoint
from nnconvert._formats.write.onnx import write_onnx
from nnconvert._frontends.lower import lower

_TYPES = {
    "uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long",
    "float16": "Half", "float32": "Float", "float64": "Double",
}  # fmt: skip


class Instance:
    """`body` is what the class writes: usually one table of fields."""

    def __init__(self, class_name, *body, version=1):
        self.class_name, self.body, self.version = class_name, body, version

    @property
    def fields(self):
        return self.body[-1]


class Function:
    def __init__(self, *upvalues, tag=8):
        self.upvalues, self.tag = list(upvalues), tag


class Storage:
    def __init__(self, values, device=""):
        self.values, self.device = np.asarray(values).reshape(-1), device


class View:
    def __init__(self, storage, shape, strides, offset=0):
        self.storage, self.shape, self.strides, self.offset = storage, shape, strides, offset


class Table(dict):
    """A table that can be a key."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def layer(class_name, *children, **fields):
    """A module. Its class is in `nn` unless it names a package; a tuple is a size."""
    fields = {"output": np.zeros(0, "float32"), "train": True} | fields
    if children:
        fields["modules"] = list(children)
    fields = {name: Storage(np.int64(value)) if type(value) is tuple else value for name, value in fields.items()}
    return Instance(class_name if "." in class_name else f"nn.{class_name}", fields)


def node(module=None, *sources, **data):
    """An nngraph node. As in Torch7, it holds its sources both as a list and as keys."""
    mapindex = {position: source.fields["data"] for position, source in enumerate(sources, 1)}
    mapindex |= {source.fields["data"]: position for position, source in enumerate(sources, 1)}
    data = Table(data, mapindex=mapindex, **({"module": module} if module else {}))
    return Instance("nngraph.Node", {"data": data, "children": list(sources)})


def graph(*nodes, **fields):
    """A gModule of `nodes` in running order. The last is written first, so the file nests as deep as the graph is."""
    return layer("gModule", outnode=nodes[-1], innode=nodes[0], forwardnodes=list(nodes), **fields)


def save(path, root, text=False, long_bytes=8):
    writer = _Writer(text, long_bytes)
    pending = [root]
    while pending:
        pending += reversed(writer.start(pending.pop()))
    path.write_bytes(writer.data)
    return path


def exported(path, folder, shapes):
    """The graph, and a function that runs it."""
    graph = lower(open_checkpoint(path), shapes)
    write_onnx(folder / "model.onnx", graph)
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

    def run(*inputs):
        return session.run(None, {p.name: x.astype(p.dtype.name) for p, x in zip(graph.inputs, inputs, strict=True)})

    return graph, run


def assert_close(found, wanted):
    for have, want in zip(found, map(np.asarray, wanted), strict=True):
        assert have.shape == want.shape
        np.testing.assert_allclose(have, want, rtol=1e-4, atol=1e-5 * np.abs(want).max())


class _Writer:
    def __init__(self, text, long_bytes):
        self.text, self.long = text, "q" if long_bytes == 8 else "i"
        self.data = bytearray()
        self.seen = {}

    def numbers(self, code, *values):
        if not self.text:
            self.data += struct.pack(f"<{len(values)}{code}", *values)
        elif values:
            self.data += " ".join(map(repr, values)).encode() + b"\n"

    def raw(self, data):
        self.data += data + (b"\n" if self.text and data else b"")

    def string(self, data):
        self.numbers("i", len(data))
        self.raw(data)

    def start(self, value):
        """Writes the start of one object, and returns the objects inside it."""
        if value is None or isinstance(value, bool):
            self.numbers("i", 0 if value is None else 5)
            self.numbers("i", *([] if value is None else [int(value)]))
        elif isinstance(value, int | float):
            self.numbers("i", 1)
            self.numbers("d", value)
        elif isinstance(value, str):
            self.numbers("i", 2)
            self.string(value.encode("utf-8", "surrogateescape"))
        else:
            tag = 3 if isinstance(value, dict | list) else getattr(value, "tag", 4)
            is_new = id(value) not in self.seen
            self.numbers("i", tag)
            if tag != 6:
                self.numbers("i", self.seen.setdefault(id(value), (len(self.seen) + 1, value))[0])
            return self.body(value) if is_new else []
        return []

    def body(self, value):
        if isinstance(value, dict | list):
            self.numbers("i", len(value))
            return [
                item for pair in (value.items() if isinstance(value, dict) else enumerate(value, 1)) for item in pair
            ]
        if isinstance(value, Function):
            self.string(b"\x1bLJ\x02\n 1\n")
            return [value.upvalues]
        if isinstance(value, np.ndarray):
            shape = value.shape if value.size else ()
            value = View(Storage(value), shape, [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))])
        if isinstance(value, View):
            self.typed_class(value.storage, "Tensor")
            self.numbers("i", len(value.shape))
            for longs in (value.shape, value.strides, [value.offset + 1]):
                self.numbers(self.long, *longs)
            return [value.storage if value.shape else None]
        return self.storage(value) if isinstance(value, Storage) else self.instance(value)

    def instance(self, value):
        if value.version is not None:
            self.string(f"V {value.version}".encode())
        self.string(value.class_name.encode())
        if value.class_name.startswith("tds."):
            self.numbers(self.long, len(value.body) // (2 if value.class_name == "tds.Hash" else 1))
        return value.body

    def storage(self, storage):
        values = storage.values
        self.typed_class(storage, "Storage")
        self.numbers(self.long, values.size)
        if values.itemsize == 1:
            self.raw(values.tobytes())
        else:
            self.numbers(self.long if values.dtype == "int64" else values.dtype.char, *values.tolist())
        return []

    def typed_class(self, storage, kind):
        name = (storage.device + _TYPES[storage.values.dtype.name]).replace("CudaFloat", "Cuda")
        self.instance(Instance(f"torch.{name}{kind}"))
