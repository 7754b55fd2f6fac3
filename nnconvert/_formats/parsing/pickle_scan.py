"""The risks of pickles whose values nobody needs, or that no reader can make sense of. Damage is a risk, no error."""

import re
from collections.abc import Iterator, Mapping
from mmap import mmap
from typing import Any

from nnconvert import _limits
from nnconvert._errors import NnconvertError
from nnconvert._formats.parsing.budget import Budget
from nnconvert._formats.parsing.deflate import DeflatedStorage
from nnconvert._formats.parsing.pickle_log import PickleLog
from nnconvert._formats.parsing.unpickle import Unpickler
from nnconvert._formats.parsing.zip_archive import LOCAL_MAGIC, read_zip_range
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.risks import Risk, within
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage, Storage

_PICKLE_NAME = re.compile(
    r"\.(pkl|pickle|pck|p|dill|joblib|sav|pt|pth|pt2|ckpt|bin|pdparams|npy|npz)(\.(tar|gz|bz2|xz|zip|\d+))?$", re.I
)
# Protocols 0 and 1 have no mark, so only their usual openings are known: a dict, a list or a class.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\(+[dl]p[01]\r?\n|\(*[}\]]q[\0\1]|\(*c[\w.]+\r?\n\w+\r?\n[pq(]")
_TORCH_MAGIC = b"l\xfc\x9cF\xf9 j\xa8P\x19"  # of the legacy format, whose pickles come before its data
_NUMPY_MAGIC = b"\x93NUMPY"
_PLAIN_ARRAY = re.compile(rb"\{'descr': '[<>|=][biufcSUMm][\w\[\]]*', 'fortran_order': \w+, 'shape': [^:]*")
_HEAD_BYTES = 512
_LARGEST_REMOTE_PICKLE = 16 << 20  # a pickle has no directory, so all of it would have to be fetched


def has_pickle_name(name: str) -> bool:
    return _PICKLE_NAME.search(name) is not None


def starts_like_pickle(head: bytes) -> bool:
    """True also for a zip or an array, which may hold pickles."""
    return head.startswith((LOCAL_MAGIC, _NUMPY_MAGIC)) or _PICKLE_START.match(head) is not None


def is_too_far(source: Source) -> bool:
    """Whether looking into a pickle would take a long download."""
    if not source.is_remote or source.size <= _LARGEST_REMOTE_PICKLE:
        return False
    return not (source.head.startswith((LOCAL_MAGIC, _NUMPY_MAGIC)) or _TORCH_MAGIC in source.head)


def scan_members(members: Mapping[str, Storage], depth: int = 0) -> Iterator[Risk]:
    """The risks of those files of an archive that are pickles by name or by content."""
    for name, storage in members.items():
        is_tensor_data = name.rpartition("/")[2].isdigit()  # torch numbers its storages, and never unpickles one
        if not is_tensor_data and "__MACOSX/" not in name:
            yield from within(name, scan(storage, depth, is_named=has_pickle_name(name)))


def scan(storage: Storage, depth: int = 0, *, is_named: bool = True) -> list[Risk]:
    """The risks of a pickle, a zip or a numpy array. Bytes that are not `is_named` as one must start as one."""
    try:
        head = _head(storage)
        if not is_named and not starts_like_pickle(head):
            return []
        if head.startswith(LOCAL_MAGIC):
            return _scan_zip(storage, depth)
        if head.startswith(_NUMPY_MAGIC):
            return _scan_array(storage, head)
        return _scan_pickles(storage, 0)
    except NnconvertError as error:
        return [unread(error)]


def unread(error: NnconvertError) -> Risk:
    problem = re.split(r"\. [A-Z]|\n", error.args[0])[0].rstrip(".")  # without the advice
    return Risk("unknown", f"could not be read to its end ({problem})")


def named_at_start(source: Source) -> Iterator[Risk]:
    """The risks of a file of another format, if an unpickler is given it: one file can be valid as both."""
    log = PickleLog(Budget(source.size))
    with source.mapped() as data:
        _follow(log, data, 0, len(data))
    is_pickle = any(re.fullmatch(r"[\w.]+", name.module) for name in log.names)  # any bytes may spell some opcodes
    return log.risks() if is_pickle else iter(())


def _head(storage: Storage) -> bytes:
    length = min(storage.nbytes, _HEAD_BYTES)
    if isinstance(storage, FileStorage):
        return storage.source.read(storage.start, length)
    return storage.head(length) if isinstance(storage, DeflatedStorage) else b"".join(storage.chunks(0, length))


def _scan_zip(storage: Storage, depth: int) -> list[Risk]:
    _limits.WRAPPERS.check(depth)
    if not isinstance(storage, FileStorage):
        return [Risk("unknown", "is a compressed archive inside another, and was not read")]
    members = read_zip_range(storage.source, storage.start, storage.nbytes)
    return list(scan_members({name: member.storage for name, member in members.items()}, depth + 1))


def _scan_array(storage: Storage, head: bytes) -> list[Risk]:
    """After its header, an array of objects is a pickle."""
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    if end <= len(head) and _PLAIN_ARRAY.fullmatch(head, start, end):
        return []
    if re.match(rb"\{'descr': '\|O'", head[start:end]):
        return _scan_pickles(storage, end)
    return [Risk("unknown", "holds an array of records, whose fields may be pickled objects")]


def _scan_pickles(storage: Storage, start: int) -> list[Risk]:
    log = PickleLog(Budget(storage.nbytes))
    if isinstance(storage, FileStorage) and not storage.source.is_remote and storage.nbytes:
        with storage.source.mapped() as data:
            error = _follow(log, data, storage.start + start, storage.start + storage.nbytes)
    elif storage.nbytes > _LARGEST_REMOTE_PICKLE:
        return [Risk("unknown", "may be a pickle, and was not read, as it would have to be fetched or inflated whole")]
    else:
        error = _follow(log, b"".join(storage.chunks(0, storage.nbytes)), start, storage.nbytes)
    return [*log.risks(), *([unread(error)] if error else [])]


def _follow(log: PickleLog, data: bytes | mmap, position: int, end: int) -> NnconvertError | None:
    """Notes what the pickles that lie in a row name and call. Gives the error that stopped it, if one did."""
    unpickler = Unpickler(data, _Recorder(log))
    try:
        while position < end:
            _, position = unpickler.load(position, lambda identity: Record(GlobalName("", "storage")))
    except NnconvertError as error:
        return error
    return None


class _Recorder:
    """A Builder that knows no class: each call gives a Record."""

    def __init__(self, log: PickleLog) -> None:
        self.log, self.budget, self.name = log, log.budget, log.name

    def call(self, maker: Any, args: tuple[Any, ...]) -> Record:
        if not isinstance(maker, GlobalName | Record) or type(args) is not tuple:
            raise TypeError("a call takes a callable and a tuple")
        self.budget.spend(2)
        self.log.called(maker, args)
        return Record(maker, args)

    def build(self, target: Any, state: Any) -> Any:
        self.log.given_state(target)
        return target

    def leave_in_file(self, before: list[Any], start: int, length: int) -> object | None:
        return None
