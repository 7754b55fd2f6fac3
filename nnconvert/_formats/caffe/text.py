"""Protobuf's text format, read without a schema, so that the fields of Caffe's forks are kept and can be named."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

from nnconvert import _limits
from nnconvert._errors import UnreadableError
from nnconvert._formats.parsing.budget import Budget

_TOKEN = re.compile(
    r"""(?P<gap>\s+|\#.*)|(?P<string>"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
    r"""|(?P<word>[\w.+-]+)|(?P<mark>[{}<>\[\]:,;])|(?P<stray>.)"""
)
_CLOSERS = {"{": "}", "<": ">"}
# A token takes about as long to read as this many fields of the binary format.
_TOKEN_COST = 3


class Token(NamedTuple):
    kind: str  # a group of _TOKEN, or 'end'
    text: str
    line: int


class Block(NamedTuple):
    """A message. A list's items are fields of one name, as are a repeated field's."""

    fields: list[tuple[str, "Token | Block"]]
    line: int


def bad_line(line: int, problem: str) -> UnreadableError:
    return UnreadableError(f"line {line:,} of the prototxt {problem}.")


def parse(text: str) -> Block:
    return _Parser(text).block(Token("mark", "", 1), 0)


def _tokens(text: str) -> Iterator[Token]:
    line, budget = 1, Budget(len(text))
    for match in _TOKEN.finditer(text):
        budget.spend(_TOKEN_COST)
        if match.lastgroup == "gap":
            line += match[0].count("\n")
        else:
            yield Token(match.lastgroup or "", match[0], line)
    yield Token("end", "", line)


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = _tokens(text)
        self._next = next(self._tokens)

    def block(self, opener: Token, depth: int) -> Block:
        _limits.TREE_DEPTH.check(depth)
        block = Block([], opener.line)
        while not self._skip(_CLOSERS.get(opener.text, "")):
            if self._next.kind == "end":
                raise bad_line(opener.line, "opens a block that is never closed, so the file may be cut off")
            name = self._take("word", "a field's name").text
            self._skip(":")
            values = self._list(depth) if self._skip("[") else [self._value(depth)]
            block.fields.extend((name, value) for value in values)
            if not self._skip(","):
                self._skip(";")
        return block

    def _list(self, depth: int) -> list[Token | Block]:
        values: list[Token | Block] = []
        while not self._skip("]"):
            if values and not self._skip(","):
                raise self._unexpected("',' or ']'")
            values.append(self._value(depth))
        return values

    def _value(self, depth: int) -> Token | Block:
        if self._next.text in _CLOSERS:
            return self.block(self._take("mark", "a block"), depth + 1)
        if self._next.kind != "string":
            return self._take("word", "a value")
        line, parts = self._next.line, []
        while self._next.kind == "string":
            parts.append(self._take("string", "a string").text[1:-1])
        try:
            unescaped, _ = codecs.escape_decode("".join(parts).encode())
        except ValueError:
            raise bad_line(line, "has a backslash that starts no escape") from None
        return Token("string", unescaped.decode(errors="replace"), line)

    def _skip(self, text: str) -> bool:
        """Passes over the next token if it is `text`."""
        if self._next.text != text:
            return False
        self._next = next(self._tokens, self._next)
        return True

    def _take(self, kind: str, wanted: str) -> Token:
        if (token := self._next).kind != kind:
            raise self._unexpected(wanted)
        self._next = next(self._tokens)
        return token

    def _unexpected(self, wanted: str) -> UnreadableError:
        if self._next.kind == "end":
            return bad_line(self._next.line, f"ends before {wanted}, so the file may be cut off")
        return bad_line(self._next.line, f"has {self._next.text[:40]!r} where {wanted} belongs")
