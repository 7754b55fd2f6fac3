"""The work that a parser has done for one file, held against the limits."""

import json
from typing import Any

from nnconvert import _limits

_OBJECTS_OF_A_TENSOR = 32  # twice what torch.save spends on one


def parse_json(text: str | bytes, **options: Any) -> Any:
    """As `json.loads`, within the limits: two bytes of brackets take 60 of memory."""
    brackets: Any = "[{" if isinstance(text, str) else b"[{"
    _limits.RECORDS.check(sum(map(text.count, brackets)))
    return json.loads(text, **options)


class Budget:
    """A file's size does not bound that work: a few bytes can refer to one large value again and again."""

    def __init__(self, file_bytes: int) -> None:
        self.spent = 0
        self._storages = 0
        self._bytes = -2 * file_bytes  # a sound file's bytes may be decoded, and then parsed
        self._keys_by_hash: dict[int, set[object]] = {}

    def spend(self, objects: int) -> None:
        self.spent += objects
        _limits.RECORDS.check(self.spent)

    def count_storage(self) -> None:
        """Makes room for the tensor that views it, since a large checkpoint has more of those than RECORDS allows."""
        self._storages += 1
        _limits.TENSORS.check(self._storages)
        self.spent -= _OBJECTS_OF_A_TENSOR

    def spend_bytes(self, count: int) -> None:
        self._bytes += count
        _limits.INFLATED_BYTES.check(self._bytes)

    def keys(self, keys: list[Any]) -> list[Any]:
        """Passes keys or set members that are cheap to hash and to tell apart."""
        for key in keys:
            if type(key) is not str and not (type(key) is int and key.bit_length() < 61):
                self._check_key(key)
        return keys

    def _check_key(self, key: object) -> None:
        parts = [key]
        for part in parts:
            if isinstance(part, tuple | frozenset):
                _limits.KEY_PARTS.check(len(parts) + len(part))
                parts += part
        self.spend(len(parts))
        alike = self._keys_by_hash.setdefault(hash(key), set())
        alike.add(key)
        _limits.KEYS_ALIKE.check(len(alike))
