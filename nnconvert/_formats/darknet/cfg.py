"""The sections of a cfg. configparser cannot read one: its sections repeat, and a key's first value counts."""

import re
from typing import Any, NamedTuple

from nnconvert import _limits
from nnconvert._errors import UnreadableError

_SPELLINGS = {
    "network": "net", "conv": "convolutional", "conn": "connected", "max": "maxpool", "avg": "avgpool",
    "local_avg": "local_avgpool", "soft": "softmax", "silence": "empty",
}  # fmt: skip
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Section(NamedTuple):
    type: str
    options: dict[str, Any]  # numbers, lists of them, and text
    line: int

    def problem(self, text: str) -> UnreadableError:
        return UnreadableError(f"the [{self.type}] at line {self.line:,} of the cfg {text}.")

    def integer(self, name: str, default: int, least: int = 1) -> int:
        value = self.options.get(name, default)
        if type(value) is not int or value < least:
            raise self.bad_option(name, f"a whole number from {least} up")
        return value

    def bad_option(self, name: str, wanted: str) -> UnreadableError:
        given = f"{name}={str(self.options[name])[:40]}" if name in self.options else f"no {name}"
        return self.problem(f"has {given}, where it takes {wanted}")


def parse_cfg(text: str) -> list[Section]:
    """The [net] section, and then the layers."""
    sections: list[Section] = []
    for number, spaced in enumerate(text.splitlines(), 1):
        line = "".join(spaced.split())  # Darknet drops all white space
        if not line or line[0] in "#;":
            continue
        name, equals, value = line.partition("=")
        if header := re.fullmatch(r"\[(\w+)\]([#;].*)?", line):
            _limits.GRAPH_NODES.check(len(sections))
            sections.append(Section(_SPELLINGS.get(header[1], header[1]), {}, number))
        elif not (sections and equals):
            wanted = "a [section] or a key=value" if sections else "[net]"
            raise UnreadableError(f"line {number:,} of the cfg has {spaced.strip()[:40]!r} where {wanted} belongs.")
        else:
            sections[-1].options.setdefault(name, _value(value))
    if not sections or sections[0].type != "net":
        raise UnreadableError("it does not start with [net], so it is no Darknet cfg.")
    if len(sections) == 1:
        raise UnreadableError("the cfg has no layer after [net], so it may be cut off.")
    return sections


def _value(text: str) -> Any:
    """A comment may follow numbers. After a name it is a part of the name, as in Darknet."""
    parts = re.split("[#;]", text, maxsplit=1)[0].removesuffix(",").split(",")
    if not all(map(_FLOAT.fullmatch, parts)):
        return text
    numbers = [int(part) if _INTEGER.fullmatch(part) else float(part) for part in parts]
    return numbers if len(numbers) > 1 else numbers[0]
