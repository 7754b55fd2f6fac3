"""Writes safetensors as a stream. The library's own writer needs every tensor in memory at once."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nnconvert._errors import OutputError, UnsupportedError
from nnconvert._formats.safetensors import METADATA_KEY
from nnconvert._formats.write.stream import Track, write_tensors
from nnconvert._model.tensor import Tensor


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], track: Track) -> None:
    # Widest first keeps every tensor aligned with no padding; within a width, the model's order stays.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header = _header(ordered, {"format": "pt", **metadata})
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        write_tensors(file, ordered, track)
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise OutputError(f"safetensors rejects the result ({error}). Try --max-shard-size, or --pth.") from error


def _header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {METADATA_KEY: dict(sorted(metadata.items()))}
    position = 0
    for name, tensor in tensors.items():
        if tensor.dtype.safetensors is None:
            raise UnsupportedError(f"{name} is {tensor.dtype}, which safetensors cannot hold. Use --pth.")
        if name == METADATA_KEY:
            raise UnsupportedError(f"safetensors reserves the name {name}. Change it with --rename.")
        end = position + tensor.nbytes
        entries[name] = {"dtype": tensor.dtype.safetensors, "shape": tensor.shape, "data_offsets": (position, end)}
        position = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    return header + b" " * (-len(header) % 8)
