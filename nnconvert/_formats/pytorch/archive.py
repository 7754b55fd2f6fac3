"""The records of a PyTorch archive, zipped or unzipped, and the pickles among them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from nnconvert import _limits
from nnconvert._errors import damaged
from nnconvert._formats.parsing.budget import parse_json
from nnconvert._formats.parsing.deflate import DeflatedStorage
from nnconvert._formats.parsing.zip_archive import Member, read_zip_range
from nnconvert._formats.pytorch.legacy import Stream, load_from_bytes
from nnconvert._formats.pytorch.objects import Objects
from nnconvert._formats.pytorch.tensors import storage_dtype
from nnconvert._model.source import Source
from nnconvert._model.storage import MissingStorage, Storage
from nnconvert._model.tensor import Tensor

# Each kind of archive has one of these at its top.
MAIN_RECORDS = ("data.pkl", "model.json", "archive_format", "serialized_exported_program.json")


class Archive:
    def __init__(self, source: Source, records: Mapping[str, Storage], objects: Objects | None = None) -> None:
        self.source, self.records = source, records
        self.objects = objects or Objects(source, load_from_bytes)
        self._used: set[Storage] = set()
        self._missing: dict[tuple[str, int], Storage] = {}

    @classmethod
    def of_zip(cls, source: Source, members: Mapping[str, Member], objects: Objects | None = None) -> "Archive":
        """The records lie under one top folder of any name, or more if the archive was zipped again."""
        mains = [name for name in members if name.endswith(MAIN_RECORDS) and name.rpartition("/")[2] in MAIN_RECORDS]
        main = min(mains, key=lambda name: name.count("/"), default="")
        top = main[: main.rfind("/") + 1]
        records = {name[len(top) :]: member.storage for name, member in members.items() if name.startswith(top)}
        return cls(source, records, objects)

    @classmethod
    def inside(cls, source: Source, start: int, length: int, objects: Objects | None = None) -> "Archive":
        members = read_zip_range(source, start, length)
        archive = cls.of_zip(source, members, objects)
        archive.objects.budget.spend(len(members))
        archive.expect_pickles(members)
        return archive

    def expect_pickles(self, members: Mapping[str, Member]) -> None:
        """Lists them as unread until they are read. torch may take another of a zip's folders than we do."""
        self.objects.unread |= {member.storage: name for name, member in members.items() if is_pickle_record(name)}

    def record(self, name: str) -> Storage:
        if name not in self.records:
            raise damaged(f"its record {name} is missing")
        return self.records[name]

    def read(self, name: str) -> bytes:
        storage = self.record(name)
        self.objects.budget.spend_bytes(storage.nbytes)
        if isinstance(storage, DeflatedStorage) and storage.nbytes > _limits.HEADER_BYTES.most:
            _limits.INFLATION.check(storage.nbytes // self.source.size)
        return b"".join(storage.chunks(0, storage.nbytes))

    def read_json(self, name: str) -> Any:
        _limits.HEADER_BYTES.check(self.record(name).nbytes)
        return parse_json(self.read(name))

    def unpickle(self, name: str = "data") -> Any:
        """The value of `name`.pkl, whose storages are the records in `name`/."""
        self.objects.unread.pop(self.record(f"{name}.pkl"), None)
        return Stream(self.objects, self.read(f"{name}.pkl")).load(partial(self.resolve, f"{name}/"))

    def resolve(self, folder: str, identity: tuple[Any, ...]) -> Tensor:
        _, kind, key, device, count = identity[:5]
        if type(count) is not int or type(key) is not str or type(device) is not str:
            raise TypeError("a storage has a key, a device and a length")
        dtype = storage_dtype(kind)
        itemsize = dtype.itemsize
        storage = self._storage(folder + key, count * itemsize)
        if storage.nbytes // itemsize > count:
            raise damaged(f"the storage {folder}{key} is larger than the {count:,} elements that its tensors declare")
        return Tensor(dtype, (count,), storage, 0, None, device, None, self.is_big_endian)

    def placed(self, tensor: Tensor, name: str, device: str) -> Tensor:
        """`tensor`, which a table described, as a view of the record `name`."""
        nbytes = (tensor.offset + tensor.span) * tensor.dtype.itemsize if tensor.numel else 0
        return replace(tensor, storage=self._storage(name, nbytes), device=device, big_endian=self.is_big_endian)

    def _storage(self, name: str, nbytes: int) -> Storage:
        _limits.IDENTIFIER.check(len(name))
        storage = self.records.get(name)
        if storage is None:
            return self._missing.setdefault((name, nbytes), MissingStorage(self.source, nbytes, _missing(name)))
        if storage.nbytes < nbytes:
            raise damaged(f"the storage {name} is too short: it holds only {storage.nbytes:,} of {nbytes:,} bytes")
        if storage not in self._used:
            self._used.add(storage)
            self.objects.budget.count_storage()
        return storage

    @cached_property
    def is_big_endian(self) -> bool:
        order = self.read("byteorder").strip() if "byteorder" in self.records else b"little"
        if order not in (b"little", b"big"):
            raise damaged("its byte order is neither little nor big")
        return order == b"big"

    @property
    def writer(self) -> str:
        if ".format_version" in self.records:
            return "PyTorch 2.6 or later"
        return "PyTorch 2.1 or later" if "byteorder" in self.records else "PyTorch 1.4 to 2.0"


def is_pickle_record(name: str) -> bool:
    """torch finds a record in any letter case."""
    return not name[-1:].isdigit() and name.lower().endswith((".pkl", ".pt"))


def _missing(name: str) -> str:
    return f"the storage {name} is missing, so a tensor's values cannot be read. Use the whole original checkpoint."
