"""The syntax tree of a Python file or a notebook, be it written for Python 2 or for IPython."""

import ast
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

CODE_SUFFIXES = (".py", ".ipynb")
_MOST_REPAIRS = 200
_PYTHON_CELL_MAGICS = ("%%time", "%%capture", "%%prun", "%%writefile")
_PRINT_OR_MAGIC = re.compile(r"(?m)^(\s*(?:(?:if|elif|else|for)\b[^\n]*?:\s*)?)(?:print\b|exec\b|[%!]|\w+ *= *[%!]).*")
_OLD_SYNTAX = (
    (re.compile(r"(except\s+[\w.]+|except\s*\(.*\))\s*,\s*(\w+)\s*:"), r"\1 as \2:"),
    (re.compile(r"raise\s+(\w+)\s*,\s*(.+)"), r"raise \1(\2)"),
    (re.compile(r"\basync\s*="), "non_blocking="),
)


def read_code(path: Path) -> str:
    """Of a notebook, the code cells that parse, one after another. An unreadable file gives nothing."""
    try:
        text = path.read_text("utf-8-sig", "replace")
        return "\n".join(_cells(json.loads(text))) if path.suffix.lower() == ".ipynb" else text
    except (OSError, ValueError, RecursionError, AttributeError, TypeError):
        return ""


def parse_code(text: str, *, may_drop: bool = True) -> ast.Module | None:
    """Lines keep their numbers. None if the text is no Python that we can mend."""
    lines = text.split("\n")
    is_python2 = False
    for _ in range(_MOST_REPAIRS):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("\n".join(lines))
            return _with_classic_division(tree) if is_python2 and "import division" not in text else tree
        except TabError:
            lines = [line.expandtabs(8) for line in lines]
        except SyntaxError as error:
            is_python2 |= "Missing parentheses in call to 'print'" in error.msg
            index = (error.lineno or 0) - 1
            if not 0 <= index < len(lines) or not (_mend(lines, index) or (may_drop and _drop_block(lines, index))):
                return None
        except (ValueError, RecursionError, MemoryError):
            return None
    return None


def dotted_name(node: ast.AST) -> str:
    """'nn.Conv2d' for that expression. What it starts from is left out unless it is a name."""
    if isinstance(node, ast.Attribute):
        return f"{dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST) -> str:
    """'hidden' for `hidden`, `args.hidden` and `config["hidden"]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return ""


@lru_cache(maxsize=256)
def uses_by_name(tree: ast.AST) -> dict[str, list[ast.AST]]:
    """For each `last_name`, the expressions and statements that have it directly in them."""
    uses = defaultdict(list)
    for node in ast.walk(tree):
        for name in {last_name(child) for child in ast.iter_child_nodes(node)}:
            uses[name].append(node)
    return dict(uses)


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))


def _cells(notebook: dict[str, list[dict[str, str]]]) -> Iterator[str]:
    for cell in notebook.get("cells", ()):
        text = "".join(cell.get("source", ""))
        is_other_language = text.startswith("%%") and not text.startswith(_PYTHON_CELL_MAGICS)
        if cell.get("cell_type") == "code" and not is_other_language and parse_code(text, may_drop=False):
            yield text


def _mend(lines: list[str], index: int) -> bool:
    line = lines[index]
    for pattern, replacement in _OLD_SYNTAX:
        lines[index] = pattern.sub(replacement, lines[index])
    if lines[index] == line and _PRINT_OR_MAGIC.match(line):
        lines[index] = _PRINT_OR_MAGIC.sub(r"\1pass", line)
        dropped = line
        while index + 1 < len(lines) and (dropped.endswith("\\") or dropped.count("(") > dropped.count(")")):
            index += 1
            dropped, lines[index] = dropped + lines[index], ""
        return True
    return lines[index] != line


def _drop_block(lines: list[str], index: int) -> bool:
    """Without a broken function or main block, the rest of a script still tells how it builds its model."""
    tops = [number for number, line in enumerate(lines) if re.match(r"[\w@]", line)]
    start = max((number for number in tops if number <= index), default=0)
    if not (head := re.match(r"def \w+|if __name__", lines[start])):
        return False
    end = next((number for number in tops if number > index), len(lines))
    kept = f"{head[0]}(*_, **__): raise SyntaxError('it does not parse')" if head[0].startswith("def") else ""
    block, before = [kept, *[""] * (end - start - 1)], lines[start:end]
    lines[start:end] = block
    return block != before


def _with_classic_division(tree: ast.Module) -> ast.Module:
    class Classic(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
            self.generic_visit(node)
            if not isinstance(node.op, ast.Div):
                return node
            return ast.copy_location(
                ast.Call(ast.Name("_classic_division", ast.Load()), [node.left, node.right], []), node
            )

    mended: ast.Module = ast.fix_missing_locations(Classic().visit(tree))
    return mended
