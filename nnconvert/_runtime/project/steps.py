"""A file's or a function's statements as a flat list, with the names that each one binds or changes."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnconvert._runtime.project.source import calls_in, dotted_name, last_name

Position = tuple[int, int]
END: Position = (1 << 60, 0)
Definition = ast.ClassDef | ast.FunctionDef
_WORK = re.compile(
    r"(^|\.)(train|fit|main|run|evaluate|test|input|backward|step|save|exit|urlopen)(_\w+)?$"
    r"|(?i:data_?set|loader|download|datamodule|read_csv)"
)
_ABOUT_SETTINGS = re.compile(r"(?i)conf|cfg|opt(?!im)|arg|param|setting")
_CHANGING_METHOD = re.compile(r"add|set_?default|update|append|extend|insert|pop|remove|merge|register|sort|reverse")


class Guard(NamedTuple):
    """The statement runs only if the test of `branching` comes out as `holds`."""

    branching: ast.If | ast.IfExp
    holds: bool


@dataclass(frozen=True, eq=False)
class Step:
    node: ast.stmt
    binds: frozenset[str] = frozenset()  # "*" for a star import
    changes: frozenset[str] = frozenset()  # in place
    guards: tuple[Guard, ...] = ()
    loop: ast.stmt | None = None  # it counts only for what comes later in this loop
    in_main: bool = False


def start_of(node: ast.stmt | ast.expr) -> Position:
    return node.lineno, node.col_offset


def end_of(node: ast.stmt | ast.expr) -> Position:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def holds_position(node: ast.stmt | ast.expr, position: Position) -> bool:
    return start_of(node) <= position < end_of(node)


def does_work(node: ast.AST) -> bool:
    """It looks as if it trains, reads a data set or waits. Such a statement is never run."""
    names = (dotted_name(call.func) for call in calls_in(node))
    return any(_WORK.search(name) and not _ABOUT_SETTINGS.search(name.rpartition(".")[2]) for name in names)


def is_script(tree: ast.Module) -> bool:
    """Importing it would parse arguments, write a file or start its work."""
    for step in flat_steps(tree.body):
        if not step.in_main and not isinstance(step.node, Definition):
            calls = list(calls_in(step.node))
            if does_work(step.node) or any(last_name(call.func) == "parse_args" or _writes(call) for call in calls):
                return True
    return False


def is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and bool(
        re.fullmatch(r"__name__ == '__main__'|'__main__' == __name__", ast.unparse(node.test))
    )


def flat_steps(body: list[ast.stmt]) -> list[Step]:
    return [step for node in body for step in _steps(node)]


def _steps(node: ast.stmt) -> Iterator[Step]:
    match node:
        case ast.If() if is_main_guard(node):
            yield from (replace(step, in_main=True) for step in flat_steps(node.body))
            yield from flat_steps(node.orelse)
        case ast.If():
            for holds, branch in ((True, node.body), (False, node.orelse)):
                yield from (replace(step, guards=(Guard(node, holds), *step.guards)) for step in flat_steps(branch))
        case ast.With():
            for item in node.items:
                target = item.optional_vars or ast.Name("_", ast.Store())
                yield _plain(_at(ast.Assign([target], item.context_expr), item.context_expr))
            yield from flat_steps(node.body)
        case ast.Try() if not any(isinstance(inner, ast.Import | ast.ImportFrom) for inner in node.body):
            yield from flat_steps(node.body + node.orelse)
        case ast.Try():
            yield _whole(node, flat_steps(node.body + node.orelse + [s for h in node.handlers for s in h.body]))
        case ast.For() | ast.While():
            yield from _loop_steps(node)
        case ast.Import() | ast.ImportFrom():
            yield from (_one_import(node, alias) for alias in node.names)
        case _:
            yield _plain(node)


def _loop_steps(node: ast.For | ast.While) -> Iterator[Step]:
    inner = flat_steps(node.body)
    if isinstance(node, ast.For):  # inside the loop its variable has no one value
        yield Step(_at(ast.Pass(), node.iter), _stored_names(node.target), loop=node)
    yield from (replace(step, loop=step.loop or node) for step in inner)
    if not does_work(node):
        yield _whole(node, inner)


def _whole(node: ast.stmt, inner: list[Step]) -> Step:
    binds = frozenset().union(*(step.binds for step in inner))
    return Step(node, binds, frozenset().union(*(step.changes for step in inner)) - binds)


def _one_import(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> Step:
    single = ast.Import([alias]) if isinstance(node, ast.Import) else ast.ImportFrom(node.module, [alias], node.level)
    return Step(_at(single, node), frozenset({alias.asname or alias.name.partition(".")[0]}))


def _plain(node: ast.stmt) -> Step:
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return Step(node, frozenset({name}))
        case ast.Assign(targets=targets):
            return _assignment(node, targets)
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target, value=ast.expr()):
            return _assignment(node, [target])
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr=method) as called)) if _CHANGING_METHOD.match(method):
            return Step(node, changes=frozenset({_root(called)}))
        case ast.Expr(value=ast.Call() as call) if _ABOUT_SETTINGS.search(last_name(call.func)):  # add_options(parser)
            return Step(node, changes=frozenset(arg.id for arg in call.args[:1] if isinstance(arg, ast.Name)))
    return Step(node)


def _assignment(node: ast.stmt, targets: list[ast.expr]) -> Step:
    binds = frozenset().union(*map(_stored_names, targets))
    return Step(node, binds, frozenset(_root(t) for t in targets if isinstance(t, ast.Attribute | ast.Subscript)))


def _stored_names(target: ast.expr) -> frozenset[str]:
    return frozenset(n.id for n in ast.walk(target) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _at(node: ast.stmt, place: ast.AST) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(node, place))


def _writes(call: ast.Call) -> bool:
    modes = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
    is_for_writing = any(isinstance(mode, ast.Constant) and str(mode.value)[:1] in ("w", "a", "x") for mode in modes)
    return last_name(call.func) == "open" and is_for_writing
