"""What programs may rely on. Add to public_surface.txt freely; a line that goes or changes breaks someone's program."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import nnconvert
from tests.generators.command_reference import commands

PINNED = Path(__file__).with_name("public_surface.txt")
PUBLIC_ATTRIBUTES = {
    "Checkpoint": "path format key named_modules parameter_dict",
    "Module": "type class_name options parameters buffers children",
    "Tensor": "dtype shape numel nbytes device read chunks sha256",
}


def command_lines():
    for name, command in commands().items():
        for option in command.params:
            spelling = f"<{option.name}>" if option.param_type_name == "argument" else None
            yield from (f"nnconvert {name} {spelling or flag}" for flag in option.opts)


def field_lines(result, path):
    """A result's fields, which are its JSON fields too, down through the dataclasses that they name."""
    known = {
        value.__name__: value
        for name, module in sys.modules.items()
        if name.startswith(("nnconvert._ops", "nnconvert._forward", "nnconvert._weights"))
        for value in vars(module).values()
        if isinstance(value, type) and dataclasses.is_dataclass(value)
    }
    for field in dataclasses.fields(result):
        if not field.name.startswith("_"):
            yield f"{path}.{field.name}"
            for word in sorted(known.keys() & set(re.findall(r"\w+", str(field.type)))):
                yield from field_lines(known[word], f"{path}.{field.name}")


def python_lines():
    for name, value in [(name, getattr(nnconvert, name)) for name in nnconvert.__all__]:
        if name in PUBLIC_ATTRIBUTES:
            present = {*dir(value), *value.__dataclass_fields__}
            yield from (f"{name}.{attribute}" for attribute in PUBLIC_ATTRIBUTES[name].split() if attribute in present)
        elif dataclasses.is_dataclass(value):
            yield from field_lines(value, name)
        elif isinstance(value, type):
            yield f"{name}({value.__base__.__name__})"
        else:
            for position, argument in enumerate(inspect.signature(value).parameters.values()):
                place = "" if argument.kind is argument.KEYWORD_ONLY else f"{position}: "
                yield f"{name}({place}{argument.replace(annotation=argument.empty)})"


def surface():
    return [*command_lines(), *python_lines()]


def test_the_surface_is_the_pinned_one():
    assert set(surface()) == set(PINNED.read_text("utf-8").splitlines())


def test_exit_codes(cli):
    for seed in (1, 2):
        nnconvert.build({"class": "torch.nn.Linear", "args": [2, 2]}, f"{seed}.pth", seed=seed)
    calls = [
        ("diff", "1.pth", "1.pth"),
        ("diff", "1.pth", "2.pth"),
        ("diff", "1.pth", "absent.pth"),
        ("diff", "--what"),
    ]
    assert [cli(*call).code for call in calls] == [0, 1, 2, 2]
    assert "class" in json.loads(cli("inspect", "1.pth", "--json").out)["modules"][0]
    assert cli("--version").out == f"nnconvert {nnconvert.__version__}\n"


def test_importing_the_package_imports_none_of_it():
    script = "import sys, nnconvert; print([name for name in sys.modules if name.startswith(('nnconvert.', 'numpy'))])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
