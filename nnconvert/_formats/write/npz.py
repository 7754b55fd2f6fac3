"""Writes an .npz as a stream: a zip with one .npy member for each tensor."""

import io
import re
import zipfile
from collections.abc import Mapping
from itertools import chain
from pathlib import Path, PureWindowsPath

import numpy as np

from nnconvert._errors import UnsupportedError
from nnconvert._formats.write.stream import Track, named_chunks
from nnconvert._formats.write.zip_member import add_member
from nnconvert._model.tensor import Tensor

_LONGEST_NAME_BYTES = 65_000


def write_npz(path: Path, tensors: Mapping[str, Tensor], track: Track = iter) -> None:
    headers = {name: _header(name, tensor) for name, tensor in tensors.items()}
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, tensor in tensors.items():
            chunks = chain([headers[name]], track(named_chunks(name, tensor)))
            add_member(archive, f"{name}.npy", len(headers[name]) + tensor.nbytes, chunks)


def write_npy(path: Path, tensor: Tensor) -> None:
    with path.open("wb") as file:
        file.write(_header(path.stem, tensor))
        file.writelines(tensor.chunks())


def _header(name: str, tensor: Tensor) -> bytes:
    if tensor.dtype.name.startswith(("bfloat", "float8")):
        raise UnsupportedError(
            f"{name} is {tensor.dtype}, which npz cannot hold. Add --dtype f32, or use --safetensors."
        )
    if re.search("[\0\ud800-\udfff]", name) or len(name.encode()) > _LONGEST_NAME_BYTES:
        raise UnsupportedError(f"{name[:80]} cannot name a member of an npz. Change it with --rename.")
    member = PureWindowsPath(f"{name}.npy")  # which knows both separators
    if member.root or ".." in member.parts:
        raise UnsupportedError(
            f"{name[:80]} would be unpacked outside the npz's folder. Change it with --rename, or use --safetensors."
        )
    header = io.BytesIO()
    layout = {"descr": np.dtype(tensor.dtype.name).str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(header, layout)
    return header.getvalue()
