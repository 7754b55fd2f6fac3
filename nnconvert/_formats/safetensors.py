"""safetensors: an 8-byte header length, a JSON header, then every tensor's bytes with no gaps."""

from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnsupportedError, damaged
from nnconvert._formats.parsing.budget import parse_json
from nnconvert._model.checkpoint import Contents
from nnconvert._model.dtype import BY_SAFETENSORS, DType
from nnconvert._model.risks import no_risks
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Tensor
from nnconvert._wording import shape_text

METADATA_KEY = "__metadata__"
_DTYPES = BY_SAFETENSORS | {
    "F4": DType("float4_e2m1fn", "packed", 1, block=2),
    "F6_E2M3": DType("float6_e2m3fn", "packed", 3, block=4),
    "F6_E3M2": DType("float6_e3m2fn", "packed", 3, block=4),
}


def matches(source: Source) -> bool:
    is_binary = b"\0" in source.head[:8] or b"\xff" in source.head[:8]  # any possible length ends in zeros
    return is_binary and source.head[8:].lstrip(b" \t\r\n").startswith((b'{"', b"{}", b"{ ", b"{\n"))


def read(source: Source) -> Contents:
    header_bytes = int.from_bytes(source.head[:8], "little")
    _limits.HEADER_BYTES.check(header_bytes)
    text = source.read(8, header_bytes, "its header")
    try:
        header = parse_json(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise damaged(f"its safetensors header is not valid JSON ({error})") from None
    metadata = header.pop(METADATA_KEY, None) or {}
    _limits.TENSORS.check(len(header))
    # The header is sorted by name or by dtype; the order of the data is all that is left of the model's.
    entries = sorted(header.items(), key=lambda entry: entry[1]["data_offsets"])
    tensors = {}
    position = start = 8 + header_bytes
    for name, entry in entries:
        if start + entry["data_offsets"][0] != position:
            raise damaged(f"the data of {name!r} overlaps another tensor's, or follows a gap")
        tensors[name] = _tensor(source, name, entry, position)
        position += tensors[name].nbytes
    if position < source.size:
        raise damaged(f"{source.size - position:,} bytes follow its last tensor")
    contents = Contents("safetensors", tensors, [source.shown_as], metadata=dict(metadata), keeps_order=False)
    contents.read_risks = no_risks
    contents.portable_metadata = {key: text for key, text in contents.metadata.items() if isinstance(text, str)}
    return contents


def _tensor(source: Source, name: str, entry: dict[str, Any], position: int) -> Tensor:
    if entry["dtype"] not in _DTYPES:
        raise UnsupportedError(f"{name!r} has the unknown dtype {entry['dtype']!r}. A newer nnconvert may know it.")
    first, last = entry["data_offsets"]
    tensor = Tensor(_DTYPES[entry["dtype"]], tuple(entry["shape"]), None)
    if tensor.nbytes != last - first:
        raise damaged(
            f"the size of {name!r} does not match its shape: {tensor.dtype} {shape_text(tensor.shape)} "
            f"needs {tensor.nbytes:,} bytes, and its offsets give {last - first:,}"
        )
    tensor.storage = FileStorage(source, position, tensor.nbytes)
    return tensor


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise damaged("its header has a duplicate name")
    return entries
