"""Writes a state dict in torch's zip container, without torch."""

import struct
import zipfile
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

from nnconvert._formats.write.stream import Track, named_chunks
from nnconvert._formats.write.zip_member import add_member
from nnconvert._model.tensor import Tensor, c_strides

# Pickle opcodes, protocol 2.
_START, _STOP, _MARK, _TUPLE, _CALL, _BUILD, _FALSE = b"\x80\x02", b".", b"(", b"t", b"R", b"b", b"\x89"
_EMPTY_DICT, _SET_ITEM, _PERSISTENT_ID, _GLOBAL, _TEXT, _LONG = b"}", b"s", b"Q", b"c", b"X", b"\x8a"


def write_pth(path: Path, tensors: Mapping[str, Tensor], versions: Mapping[str, int], track: Track) -> None:
    """Tied tensors are stored once, and come back tied. `versions` become the state dict's `_metadata`."""
    owners: dict[Hashable, tuple[int, str]] = {}
    items = []
    for name, tensor in tensors.items():
        number, _ = owners.setdefault(tensor.place, (len(owners), name))
        items.append(_text(name) + _tensor(tensor, str(number)) + _SET_ITEM)
    state = _EMPTY_DICT + b"".join(items)
    if versions:
        metadata = _dict({module: _dict({"version": _int(version)}) for module, version in versions.items()})
        state = _ordered_dict() + b"".join(items) + _dict({"_metadata": metadata}) + _BUILD
    pickle = _START + state + _STOP
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in (("data.pkl", pickle), ("byteorder", b"little"), ("version", b"3\n")):
            add_member(archive, f"archive/{name}", len(data), [data])
        for number, name in owners.values():
            add_member(
                archive, f"archive/data/{number}", tensors[name].nbytes, track(named_chunks(name, tensors[name]))
            )


def _tensor(tensor: Tensor, key: str) -> bytes:
    # Dtypes that came after the typed storages are stored untyped, counted in bytes.
    if typed := tensor.dtype.torch_storage:
        rebuild, storage_type, count, dtype = "v2", _global("torch", f"{typed}Storage"), tensor.numel, []
    else:
        rebuild, storage_type, count = "v3", _global("torch.storage", "UntypedStorage"), tensor.nbytes
        dtype = [_global("torch", tensor.dtype.name)]
    storage = _tuple([_text("storage"), storage_type, _text(key), _text("cpu"), _int(count)]) + _PERSISTENT_ID
    view = [_int(0), _tuple(map(_int, tensor.shape)), _tuple(map(_int, c_strides(tensor.shape)))]
    no_hooks = _ordered_dict()
    return (
        _global("torch._utils", f"_rebuild_tensor_{rebuild}")
        + _tuple([storage, *view, _FALSE, no_hooks, *dtype])
        + _CALL
    )


def _ordered_dict() -> bytes:
    return _global("collections", "OrderedDict") + _tuple([]) + _CALL


def _dict(items: Mapping[str, bytes]) -> bytes:
    return _EMPTY_DICT + b"".join(_text(key) + value + _SET_ITEM for key, value in items.items())


def _global(module: str, name: str) -> bytes:
    return _GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return _MARK + b"".join(items) + _TUPLE


def _text(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return _TEXT + struct.pack("<I", len(data)) + data


def _int(number: int) -> bytes:
    size = number.bit_length() // 8 + 1
    return _LONG + bytes([size]) + number.to_bytes(size, "little")
