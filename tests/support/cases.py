"""The files in fixtures/, each with what its own framework says that it holds."""

import json
from pathlib import Path

import numpy as np
import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Case:
    def __init__(self, name):
        self.name = name
        self.folder = FIXTURES / name
        self.facts = json.loads((self.folder / "case.json").read_text("utf-8"))
        self.file = self.folder / self.facts["file"]

    def arrays(self, side, which="io"):
        """The recorded forward pass: `side` is 'input' or 'output'."""
        with np.load(self.folder / self.facts[which]) as arrays:
            return [arrays[f"{side}{i}"] for i in range(sum(name.startswith(side) for name in arrays))]


def cases(pattern="*/*", having=None):
    """Parameters for the cases whose folder fits `pattern` and whose case.json has the field `having`."""
    found = [
        Case(path.parent.relative_to(FIXTURES).as_posix()) for path in sorted(FIXTURES.glob(f"{pattern}/case.json"))
    ]
    return [pytest.param(case, id=case.name) for case in found if having is None or having in case.facts]
