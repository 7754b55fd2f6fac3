"""The run of 26 opcodes in which torch.save spells a tensor. Reading it at once halves a listing's time."""

import re
from functools import cache, lru_cache
from struct import Struct

_GET, _PUT, _INTEGER = rb"(h.|j....)", rb"r(....)", rb"(?:K.|M..|J....)"
_TUPLE = rb"(%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)" % ((_INTEGER,) * 4)
_INTEGERS = {ord("K"): Struct("<xB"), ord("M"): Struct("<xH"), ord("J"): Struct("<xi")}
read_indices = Struct("<7I").unpack


@cache
def pattern() -> re.Pattern[bytes]:
    """From after its first mark. Its groups: the values in order, each with its place in the memo if it has one."""
    key = b"|".join(rb"\x%02x\0\0\0\d{%d}" % (length, length) for length in range(1, 7))
    storage = rb"\(%b%bX(%b)%b(h.|j....|X\x06\0\0\0cuda:\dr....)" % (_GET, _GET, key, _PUT)
    view = rb"(%b)t%bQ(%b)%b%b%b%b" % (_INTEGER, _PUT, _INTEGER, _TUPLE, _PUT, _TUPLE, _PUT)
    return re.compile(storage + view + rb"([\x88\x89])%b\)R%bt%bR%b" % (_GET, _PUT, _PUT, _PUT), re.DOTALL)


@lru_cache(maxsize=1024)
def integers(opcodes: bytes) -> tuple[int, ...]:
    """Those that the opcodes push. A model has few different sizes."""
    found = re.findall(_INTEGER, opcodes, re.DOTALL)
    return tuple(_INTEGERS[opcode[0]].unpack(opcode)[0] for opcode in found)


@lru_cache(maxsize=64)
def memo_index(get: bytes) -> int:
    return int.from_bytes(get[1:], "little")
