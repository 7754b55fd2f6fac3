"""Classes that read their sizes from the script around them, as in `nn.Linear(X.shape[1], HIDDEN)`.

The data may be gone, or the constant changed since training. So those sizes become arguments for the tensors to solve.
"""

import ast
import copy
import re
from typing import Any

from nnconvert._forward.project.factories import REQUIRED, Factory, defaults_of
from nnconvert._forward.project.matching import Candidate, constructor_of
from nnconvert._forward.project.project import UNKNOWN, Place, Project
from nnconvert._runtime.project.importer import DEFINITION_SECONDS
from nnconvert._runtime.project.steps import END
from nnconvert._runtime.project.trial import is_module_class, trying

_SIZE = re.compile(r"(?:len\()?(\w+)(?:\.\w+|\[-?\d+\]|\['\w+'\]|\.size\(-?\d\))*\)?")


def with_loose_sizes(project: Project, candidate: Candidate) -> Factory | None:
    """None unless it is a module class with such sizes. Raises CodeError if it cannot be defined."""
    path, node = candidate.path, candidate.node
    if not isinstance(node, ast.ClassDef) or not (sizes := _sizes_read(project, candidate)):
        return None
    names = {text: re.sub(r"\W+", "_", text).strip("_") for text in sizes}
    opened = {names[text]: value for text, value in sizes.items()}

    class Naming(ast.NodeTransformer):
        def visit(self, inner: ast.AST) -> Any:
            name = names.get(ast.unparse(inner)) if isinstance(inner, ast.expr) else None
            return ast.copy_location(ast.Name(name, ast.Load()), inner) if name else self.generic_visit(inner)

    # In a function, so that each model keeps its own sizes for `forward`.
    define: Any = ast.parse(f"def define({', '.join(opened)}): return {node.name}").body[0]
    define.body.insert(0, Naming().visit(copy.deepcopy(node)))
    with trying(f"defining {node.name}", project.root, DEFINITION_SECONDS):
        class_for = project.scope(Place(path)).execute(define)["define"]
        sample = class_for(**{name: 1 if value is REQUIRED else value for name, value in opened.items()})

    def make(**given: Any) -> Any:
        return class_for(**{name: given.pop(name, value) for name, value in opened.items()})(**given)

    if not is_module_class(sample):
        return None
    return Factory(node.name, path, make, candidate.prefix, defaults_of(sample) | opened, node, [define], is_loose=True)


def _sizes_read(project: Project, candidate: Candidate) -> dict[str, Any]:
    """By their text: the whole numbers that the constructor takes from variables, and what cannot be worked out."""
    scope = project.scope(Place(candidate.path))
    variables = {name for step in scope.steps if isinstance(step.node, ast.Assign) for name in step.binds}
    for node in ast.walk(candidate.node):
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            variables.discard(node.arg if isinstance(node, ast.arg) else node.id)
    found = {}
    pending: list[ast.AST] = list(filter(None, [constructor_of(candidate.node)]))
    while pending:
        node = pending.pop(0)
        size = _SIZE.fullmatch(ast.unparse(node)) if isinstance(node, ast.expr) else None
        if not (isinstance(node, ast.expr) and size and size[1] in variables):
            pending += [inner for inner in ast.iter_child_nodes(node) if inner is not getattr(node, "func", None)]
        elif (value := project.value(node, Place(candidate.path), END)) is UNKNOWN or type(value) is int:
            found[size[0]] = REQUIRED if value is UNKNOWN else value
    return found
