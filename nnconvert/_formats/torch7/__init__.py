"""Torch7's serialisation, binary and ASCII. The file is one Lua object, with no magic number, index or checksum."""

import re
from collections.abc import Iterator
from functools import partial

from nnconvert._model.checkpoint import Contents
from nnconvert._model.risks import Risk, unknown_classes
from nnconvert._model.source import Source

# The top object's tag, then the index 1 that the first table, instance or function gets, or an old function's bytecode.
_BINARY_START = re.compile(rb"[\x03\x04\x07\x08]\0\0\0\x01\0\0\0|\x06\0\0\0.{4}\x1bL", re.DOTALL)
# A column of small numbers starts like a table, so text must also show a class name, bytecode or a first key.
_TEXT_START = re.compile(
    rb"(?:4 1 \d+ [A-Za-z]|[78] 1 \d+ \x1bL|6 \d+ \x1bL|"
    rb"3 1 (?:0 \Z|\d+ (?:2 \d+ |[15] \S+ [1-8] |[34] [12] )))".replace(b" ", rb"\r?\n")
)
# Loading imports nothing, and calls only a class's `read`. In these packages that restores fields.
_HARMLESS_PACKAGES = ("nn", "cudnn", "nngraph", "graph", "tds")


def is_text(source: Source) -> bool:
    return bool(_TEXT_START.match(source.head))


def matches(source: Source) -> bool:
    return is_text(source) or bool(_BINARY_START.match(source.head))


def read(source: Source) -> Contents:
    from nnconvert._formats.torch7.modules import build_tree
    from nnconvert._formats.torch7.objects import parse_binary, parse_text
    from nnconvert._formats.torch7.rates import read_rates

    parsed = parse_text(source) if is_text(source) else parse_binary(source)
    references = sorted({record.class_name for record in parsed.records})
    return Contents(
        "torch7-ascii" if is_text(source) else "torch7",
        build_tree(parsed),
        [source.shown_as],
        writer="Torch7 with 4-byte longs" if parsed.long_bytes == 4 else None,
        references=references,
        has_state_dicts=False,
        read_rates=read_rates,
        read_risks=partial(_risks, references),
        why_no_rates="the file holds no optim state, so it does not record learning rates",
    )


def _risks(classes: list[str]) -> Iterator[Risk]:
    if "function" in classes:
        yield Risk("unknown", "holds Lua functions as bytecode, which can do anything once they are called")
    others = (name for name in classes if name != "function")
    yield from unknown_classes(name for name in others if name.rpartition(".")[0] not in _HARMLESS_PACKAGES)
