"""One row a format. A row names a module of this package, imported when it is tried, that has two functions:

    matches(source) -> bool                     cheap; raises only for a damaged file of its own kind
    read(source, **companions) -> Contents      gets a Source for each companion file that the user named

No two rows with the same `sign` may match one file, so their order means nothing.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

# "magic": a magic number, or a mark as sure. A text format needs one, since `foreign` turns other text away.
# "container": it holds or lists other model files, and its `read` also gets a `read_file` for those.
# "none": `matches` can only guess, so it is asked last, once `foreign` has turned away what is no model.
Sign = Literal["magic", "container", "none"]
# What each flag that names a second file calls it.
COMPANIONS = {"weights": "weight file", "graph": "graph"}


class Format(NamedTuple):
    title: str
    reader: str
    sign: Sign
    suffixes: tuple[str, ...] = ()  # these find the model in a folder; a file's format goes by its content alone
    companions: tuple[str, ...] = ()
    is_only_data: bool = False  # true where no file can make its loader run code


ReadFile = Callable[[Source, Sequence[Format]], Contents]
FORMATS = (
    Format("PyTorch", "pytorch", "magic", (".pth", ".pt", ".ckpt", ".bin", ".pkl", ".pt2", ".tar")),
    Format("safetensors", "safetensors", "magic", (".safetensors",), is_only_data=True),
    Format("ONNX", "onnx", "none", (".onnx",)),
    Format("npz", "npz", "magic", (".npz",)),
    Format("GGUF", "gguf", "magic", (".gguf",), is_only_data=True),
    Format("Torch7", "torch7", "none", (".t7", ".net")),
    Format("BigDL", "bigdl", "none", (".model", ".bigdl"), companions=("weights",)),
    Format("Keras", "keras", "magic", (".keras", ".h5", ".hdf5"), companions=("weights", "graph")),
    Format("Caffe", "caffe", "magic", (".caffemodel",), companions=("weights", "graph")),
    Format("Darknet", "darknet", "magic", (".weights",), companions=("weights", "graph"), is_only_data=True),
    Format("archive", "wrappers", "container"),
    Format("shard index", "shards", "container", (".index.json",), is_only_data=True),
)
