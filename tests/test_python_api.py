"""What holds for every function and result of the package, the next one included."""

import ast
import dataclasses
import inspect
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import nnconvert
from nnconvert._ops import export

HANDLES = (nnconvert.Checkpoint, nnconvert.Module, nnconvert.Tensor)  # these are no results


def result_types():
    """The classes that public functions return, and those in their fields. Many are named only in quotes."""
    functions = [value for name in nnconvert.__all__ if inspect.isfunction(value := getattr(nnconvert, name))]
    pending = [function.__annotations__["return"] for function in functions]
    classes = {
        value
        for name, module in list(sys.modules.items())
        if name.startswith("nnconvert.")
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == name
    }
    found = []
    for annotation in pending:
        words = set(re.findall(r"[\w.]+", str(annotation)))
        for kind in sorted(classes, key=str):
            is_named = words & {kind.__name__, f"{kind.__module__}.{kind.__name__}"}
            if is_named and kind not in (*found, *HANDLES):
                found.append(kind)
                pending += [hint for name, hint in kind.__annotations__.items() if not name.startswith("_")]
    return found


def test_every_type_in_a_result_can_be_imported():
    found = result_types()
    assert {"TensorInfo", "Proof", "Finding", "Statistics"} <= {kind.__name__ for kind in found}
    assert [kind for kind in found if getattr(nnconvert, kind.__name__, None) is not kind] == []


def test_a_type_checker_sees_the_same_names():
    imports = [node for node in ast.walk(ast.parse(Path(nnconvert.__file__).read_text())) if hasattr(node, "module")]
    assert sorted(alias.name for node in imports for alias in node.names) == nnconvert.__all__


def test_every_result_prints_in_a_few_lines_whatever_its_lists_hold():
    for kind in result_types():
        fields = [field for field in dataclasses.fields(kind) if field.init]
        values = {f.name: ["x" * 50] * 1000 if re.search(r"list\[|dict\[", str(f.type)) else 1 for f in fields}
        assert len(repr(kind(**values))) < 600, f"put @brief on {kind.__name__}"


def test_how_a_result_prints(cli):
    torch.save({f"layer{n}.weight": torch.ones(2) for n in range(500)}, "m.pth")
    text = repr(nnconvert.inspect("m.pth"))
    assert text.startswith("Inspection(file='m.pth', format='pytorch-zip', ") and len(text.splitlines()) <= 4
    assert all(part in text for part in ("parameters=1000", "tensors=<500 items>", "Safety(verdict='safe')"))


def test_the_overloads_of_export_list_each_of_its_keywords():
    keywords = inspect.signature(nnconvert.export).parameters.keys() - {"source", "out", "to"}
    assert export._Options.__optional_keys__ == keywords


def test_natural_arguments_work_or_get_one_of_our_errors(tmp_path):
    model, path = torch.nn.Linear(2, 2), tmp_path / "m.pth"
    torch.save(model, path)
    for call in (
        lambda: nnconvert.inspect([]),
        lambda: nnconvert.diff(model, path),
        lambda: nnconvert.shapes(path, input_shapes=[(None, 2)]),
    ):
        with pytest.raises(nnconvert.UsageError):
            call()
    x = torch.ones(1, 2, requires_grad=True)
    np.testing.assert_allclose(nnconvert.run(path, x, keep=True).arrays()[0], model(x).detach(), 1e-5)
    assert nnconvert.merge(path, [path], tmp_path / "o.pth", ratio=np.array([0.25, 0.75])).ratios == [0.25, 0.75]
    nnconvert.export(path, tmp_path / "half.npz", dtype=np.float16)
    assert np.load(tmp_path / "half.npz")["weight"].dtype == np.float16
