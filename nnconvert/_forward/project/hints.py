"""What a project says of its model's input."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nnconvert._forward.project.evidence import Evidence, config_evidence
from nnconvert._forward.project.factories import Factory
from nnconvert._forward.project.project import Place, Project
from nnconvert._forward.project.sites import Site, find_sites, nearness
from nnconvert._forward.project.solver import Attempt
from nnconvert._forward.project.starts import CONFIG_FILE
from nnconvert._model.inputs import InputHint, InputSpec
from nnconvert._model.tensor import Shape
from nnconvert._runtime.project.source import calls_in, dotted_name, last_name
from nnconvert._runtime.project.steps import Definition, end_of, start_of

_MOST_HINTS = 10
_MOST_FILES = 12
_LARGEST_SIDE = 1 << 20
_MAKERS = ("randn", "rand", "zeros", "ones", "empty", "randint", "FloatTensor", "Tensor", "LongTensor")
_CROPS = ("CenterCrop", "RandomResizedCrop", "RandomSizedCrop", "RandomCrop", "Resize", "Scale")
_SIZE = re.compile(r"(?i)(im|img|image|input|crop|in|inp)_?(size|sz|shape|res|resolution|dim)|resolution|imgsz")
_LENGTH = re.compile(
    r"(?i)(max_?)?(seq(uence)?_?len(gth)?|len(gth)?)|nb_samp|(segment|chunk|clip)_(size|length|samples)|block_size|window_size|look_?back"
)
_WIDTH = re.compile(r"(\w+?)_?(?:dims?|size|dimension)|(?:n|num|dim)_?(\w+)")
_COMMENTED_SHAPE = re.compile(r"#[^(\[]*[(\[] *\w+((?: *, *\d+)+) *[)\]]")  # as in `# (batch, 1, 140)`
_DATA_SETS = dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST", "EMNIST"), 28) | {
    "CIFAR10": 32,
    "CIFAR100": 32,
    "SVHN": 32,
}
_HEIGHT = re.compile(r"(?i)((im|img|image|input|crop)_?(h|height)|height)")


def find_hints(
    project: Project, factory: Factory, site: Site | None, values: Mapping[str, Any], chosen: Evidence | None
) -> tuple[InputHint, ...]:
    """The best first: example calls of the model, its own arguments, then what the code around it resizes to."""
    sites = [found for made in filter(None, (factory, factory.builds)) for found in find_sites(project, made)]
    sites.sort(key=lambda found: (site is None or found.call is not site.call, -nearness(project, found), found.trains))
    paths = list(dict.fromkeys([*(found.place.path for found in sites), *filter(None, [factory.path])]))
    hints = [hint for found in sites[:_MOST_FILES] for hint in _example_calls(project, found)]
    hints += _named_sizes(Evidence("its arguments", dict(values)))
    hints += _named_sizes(project.stored)
    hints += _named_sizes(project.commands)
    hints += _asserted(project, factory.path, factory.node) if factory.path and factory.node else []
    hints += _from_file_name(project.files.checkpoint.name)
    hints += _named_sizes(chosen) if chosen else []
    for path in paths[:_MOST_FILES]:
        hints += _in_file(project, path)
    hints += _named_sizes(Evidence("its defaults", factory.defaults))
    for path in [path for path in project.files.code if CONFIG_FILE.fullmatch(path.stem)][:_MOST_FILES]:
        hints += _named_sizes(_constants(project, path))
    for config in config_evidence(project.files, ["input_size", "img_size", "image_size", "INPUT_HEIGHT", "height"])[
        :3
    ]:
        hints += _named_sizes(config)
    for path in project.files.mentioning([*_CROPS, "resize"], _MOST_FILES):
        hints += _in_file(project, path) if path not in paths else []
    for path in project.files.mentioning(_DATA_SETS, _MOST_FILES):
        names = (last_name(call.func) for call, _ in project.calls(path))
        hints += [
            InputHint(f"the size of {name}", size=(_DATA_SETS[name],) * 2) for name in names if name in _DATA_SETS
        ]
    distinct = {hint[1:]: hint for hint in reversed(hints)}
    return tuple(distinct[key] for key in dict.fromkeys(hint[1:] for hint in hints))[:_MOST_HINTS]


def width_hints(project: Project, fit: Attempt) -> tuple[InputHint, ...]:
    """Stated sizes such as `noise_dim`, each as an input of that name. They share out the features of joined inputs."""
    factory, solved = fit.start.factory, {knob[0] for knob in fit.invented | fit.changed}
    values = dict(_constants(project, factory.path).tree) if factory.path else {}
    for name, value in (factory.defaults | fit.values).items():
        values |= value if isinstance(value, dict) else {name: value}
        values |= dict.fromkeys(value if isinstance(value, dict) else [name]) if name in solved else {}
    return tuple(
        InputHint(name, (InputSpec(word[1] or word[2], (1, value)),))
        for name, value in values.items()
        if type(value) is int and value > 0 and (word := _WIDTH.fullmatch(str(name).lower()))
    )


def _example_calls(project: Project, site: Site) -> Iterator[InputHint]:
    """`model(torch.randn(...))`, and calls such as `summary(model, ...)` and `torch.onnx.export(model, ...)`."""
    for call, place in project.calls(site.place.path):
        if place.function is site.place.function:
            is_in_reach = end_of(call) >= end_of(site.call)
        else:
            is_in_reach = site.place.function is None or site.variable.startswith("self.")
        if not is_in_reach:
            continue
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if _is_model(call.func, site):
            fed = call.args
        elif arguments and _is_model(arguments[0], site) and arguments[1:]:
            fed = getattr(arguments[1], "elts", [arguments[1]])
            if re.search("summary|complexity|^stat$", last_name(call.func)) and (
                shape := _shape(project, arguments[1:2], place)
            ):
                yield _whole(project, place, call, [shape if len(shape) > 3 else (1, *shape)])
        else:
            continue
        shapes = [_made_shape(project, node, place) for node in fed if not isinstance(node, ast.Constant)]
        if shapes and all(shapes):
            yield _whole(project, place, call, shapes)


def _is_model(node: ast.expr, site: Site) -> bool:
    return bool(site.variable and dotted_name(node).removesuffix(".forward") == site.variable) or (
        isinstance(node, ast.Call) and site.call in ast.walk(node)
    )


def _made_shape(project: Project, node: ast.expr, place: Place) -> Shape:
    if isinstance(node, ast.Name):
        steps = [s for s in project.scope(place).steps if node.id in s.binds and end_of(s.node) <= start_of(node)]
        calls = [call for step in reversed(steps[-2:]) for call in calls_in(step.node)]
        last: ast.stmt | ast.expr = steps[-1].node if steps else node
    else:
        calls, last = list(calls_in(node)), node
    for call in calls:
        if last_name(call.func) in _MAKERS and dotted_name(call.func).startswith(("torch.", "np.")):
            sizes = [keyword.value for keyword in call.keywords if keyword.arg == "size"] or call.args
            return _shape(
                project, sizes[-1:] if last_name(call.func) == "randint" else sizes, place, batch_may_vary=True
            )
    for call in calls_in(last):
        if last_name(call.func) in ("view", "reshape") and len(shape := _shape(project, call.args, place, True)) > 1:
            return shape
    line = project.files.text(place.path).split("\n")[end_of(last)[0] - 1]
    comment = _COMMENTED_SHAPE.search(line) if last is not node else None
    return _as_shape([1, *map(int, re.findall(r"\d+", comment[1]))]) if comment else ()


def _shape(project: Project, nodes: Sequence[ast.expr], place: Place, batch_may_vary: bool = False) -> Shape:
    sizes: list[Any] = []
    for node in nodes[0].elts if len(nodes) == 1 and isinstance(nodes[0], ast.Tuple | ast.List) else nodes:
        value = project.value(node.value if isinstance(node, ast.Starred) else node, place)
        sizes += value if isinstance(value, list | tuple) else [value]
    if (
        batch_may_vary
        and len(sizes) > 1
        and (not _as_shape(sizes[0]) or "batch" in ast.unparse(nodes[0]).partition(",")[0])
    ):
        sizes[0] = 1
    return _as_shape(sizes)


def _as_shape(value: Any) -> Shape:
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    return sizes if len(sizes) <= 6 and all(type(size) is int and 0 < size < _LARGEST_SIDE for size in sizes) else ()


def _whole(project: Project, place: Place, node: ast.expr, shapes: Sequence[Shape]) -> InputHint:
    return InputHint(project.line(place.path, node), tuple(InputSpec(None, shape) for shape in shapes))


def _in_file(project: Project, path: Path) -> Iterator[InputHint]:
    """A crop comes before the resize that prepares it."""
    calls = [pair for pair in project.calls(path) if last_name(pair[0].func) in (*_CROPS, "resize")]
    for call, place in sorted(calls, key=lambda pair: (*_CROPS, "resize").index(last_name(pair[0].func))):
        name = dotted_name(call.func)
        nodes = call.args[1:] if name.startswith(("cv2.", "cv.")) else call.args
        nodes = nodes or [keyword.value for keyword in call.keywords]
        takes_two = name.startswith(("A.", "albu"))  # albumentations takes the height and the width apart
        size = _shape(project, nodes[: 1 + takes_two], place)
        if len(size) in (1, 2):  # OpenCV and Pillow put the width first
            yield InputHint(project.line(path, call), size=(size[::-1] if name.endswith("resize") else size * 2)[:2])
    yield from (hint for parser in project.parsers if parser.path == path for hint in _named_sizes(parser))
    yield from _named_sizes(_constants(project, path))


def _constants(project: Project, path: Path) -> Evidence:
    """The literals that a file assigns at its top level, or in the body of a class."""
    found = {}
    for step in project.scope(Place(path)).steps:
        for node in step.node.body if isinstance(step.node, ast.ClassDef) else [step.node]:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    with suppress(ValueError, TypeError):
                        found[name] = ast.literal_eval(value) if not isinstance(value, ast.Dict) else None
    return Evidence(project.files.shown(path), found)


def _asserted(project: Project, path: Path, definition: Definition) -> Iterator[InputHint]:
    """From `assert x.shape[1] == FRAME`."""
    methods = [method for method in definition.body if getattr(method, "name", "") == "forward"]
    for node in (node for method in methods for node in ast.walk(method)):
        match node:
            case ast.Assert(ast.Compare(left, [ast.Eq()], [right])) if re.search(r"shape\[|size\(", ast.unparse(left)):
                if (size := _shape(project, [right], Place(path))) and min(size) > 4:
                    yield _whole(project, Place(path), right, [(1, *size)])
                    yield InputHint(project.line(path, right), size=size)


def _named_sizes(evidence: Evidence) -> Iterator[InputHint]:
    for section in evidence.sections:
        entries = {str(name).lower(): value for name, value in section.own.items()}
        for name, value in entries.items():
            size, source = _as_shape(value), f"{name} in {evidence.source.removeprefix('the defaults in ')}"
            if _HEIGHT.fullmatch(name) and (
                width := _as_shape(
                    entries.get(re.sub("height$|h$", lambda h: "width"[: 5 if h[0] != "h" else 1], name))
                )
            ):
                yield InputHint(source, size=size + width)
            elif _SIZE.fullmatch(name) and len(size) > 2:
                yield InputHint(source, (InputSpec(None, size if len(size) > 3 else (1, *size)),))
            elif size and _SIZE.fullmatch(name) and (len(size) == 2 or not name.startswith("in") or size[0] >= 28):
                yield InputHint(source, size=(size * 2)[:2])
            elif len(size) == 1 and _LENGTH.fullmatch(name):
                yield InputHint(source, size=size)


def _from_file_name(name: str) -> Iterator[InputHint]:
    if pair := re.search(r"(?<!\d)([1-9]\d{1,3})x([1-9]\d{1,3})(?![\da-z])", name):
        yield InputHint("the file's name", size=(int(pair[1]), int(pair[2])))
