"""A program that lists HDF5 files for `hdf5.py`. On a damaged file, h5py can loop for ever or take gigabytes.

It is told no file's name. It is given a size, asks for the bytes that it needs, and answers with a line of JSON:
`["read", start, length]` as often as it likes, then `["done", group]`, or "refused", "damaged" or "unclear" and why.
"""

import io
import json
import re
import signal
import sys
from contextlib import suppress
from typing import Any

import h5py

_ATTRIBUTES = re.compile(r"(model|training)_config|keras_version|backend|(layer|weight)_names\d*|name|dtype")
# Any other filter would make the library look for a plug-in.
_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF)
_CPU_SECONDS_AN_OBJECT = 2
_MOST_MEMORY = 1 << 30
_MOST_DEPTH = 100
_BYTES_A_REQUEST = 1 << 14


class _RefusedError(Exception):
    pass


class _ServedFile(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self.size, self.position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def readinto(self, buffer: Any) -> int:
        length = max(min(len(buffer), self.size - self.position), 0)
        if length:
            _send("read", self.position, length)
            buffer[:length] = sys.stdin.buffer.read(length)
            self.position += length
        return length


def main() -> None:
    with suppress(ImportError, ValueError):  # Windows has no such limit, and a lower one may be set already
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    _send("ready")
    for size in sys.stdin.buffer:
        try:
            _restart_clock()
            with h5py.File(io.BufferedReader(_ServedFile(int(size)), _BYTES_A_REQUEST), "r") as file:
                top = _group(file["/"].id, set(), 0)
            _send("done", top)
        except _RefusedError as error:
            _send("refused", str(error))
        except (OSError, RuntimeError, KeyError) as error:  # how h5py passes on the library's own complaints
            _send("damaged", str(error))
        except Exception as error:
            _send("unclear", f"{type(error).__name__}: {error}")


def _send(*message: object) -> None:
    print(json.dumps(message), flush=True)


def _restart_clock() -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_AN_OBJECT)  # its signal ends the process


def _group(group: h5py.h5g.GroupID, seen: set[Any], depth: int) -> dict[str, Any]:
    if group in seen:
        raise _RefusedError("it holds one group at several places, or inside itself")
    if depth > _MOST_DEPTH:
        raise _RefusedError(f"its groups are nested deeper than the limit of {_MOST_DEPTH}")
    seen.add(group)
    found: dict[str, Any] = {"attributes": _attributes(group), "groups": {}, "datasets": {}}
    for name in list(group):
        _restart_clock()
        if b"/" in name or group.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise _RefusedError(f"{_text(name)!r} is a link, which may lead to another file")
        member = h5py.h5o.open(group, name)
        if isinstance(member, h5py.h5g.GroupID):
            found["groups"][_text(name)] = _group(member, seen, depth + 1)
        elif isinstance(member, h5py.h5d.DatasetID):
            found["datasets"][_text(name)] = _dataset(member, _text(name))
    return found


def _dataset(dataset: h5py.h5d.DatasetID, name: str) -> dict[str, Any]:
    plan, dtype, shape = dataset.get_create_plist(), dataset.dtype, dataset.shape
    if plan.get_external_count() or plan.get_layout() == h5py.h5d.VIRTUAL:
        raise _RefusedError(f"the dataset {name!r} takes its values from another file (external or virtual storage)")
    if any(plan.get_filter(index)[0] not in _FILTERS for index in range(plan.get_nfilters())):
        raise _RefusedError(f"the dataset {name!r} is compressed by a plug-in")
    if shape is not None and 0 not in shape and dataset.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
        raise _RefusedError(f"the values of the dataset {name!r} were never written")
    is_plain = dtype.kind == "V" or dataset.get_type() == h5py.h5t.py_create(dtype, logical=True)
    return {
        "dtype": _attributes(dataset).get("dtype") if dtype.str == "|V2" else dtype.str,
        "shape": shape,
        "offset": dataset.get_offset() if is_plain else None,
        "stored_bytes": dataset.get_storage_size(),
    }


def _attributes(holder: h5py.h5g.GroupID | h5py.h5d.DatasetID) -> dict[str, str | list[str]]:
    if not h5py.h5a.get_num_attrs(holder):
        return {}
    stored = h5py.HLObject(holder).attrs
    values = {name: stored[name] for name in stored if _ATTRIBUTES.fullmatch(_text(name))}
    return {name: list(map(_text, v)) if getattr(v, "ndim", 0) else _text(v) for name, v in values.items()}


def _text(value: object) -> str:
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


if __name__ == "__main__":
    main()
