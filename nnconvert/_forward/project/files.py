"""The code and config files of a project. They are read at once, but parsed only when their text looks relevant."""

import ast
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from nnconvert._errors import UsageError
from nnconvert._runtime.project.source import CODE_SUFFIXES, parse_code, read_code

MOST_CODE_FILES = 20_000
_ENTRIES_PER_CODE_FILE = 25  # data files and folders count too, but for less
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".conf", ".toml")
_MANUAL_SUFFIXES = (".md", ".sh")
_LARGEST = {".py": 2 << 20, ".ipynb": 32 << 20, **dict.fromkeys(_CONFIG_SUFFIXES + _MANUAL_SUFFIXES, 256 << 10)}
_NEVER_CODE = {"__pycache__", "node_modules", "site-packages", "dist-packages"}
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_DATA_NAMES = {"data", "dataset", "datasets", "images", "imgs", "wandb"}
_MANY_ENTRIES = 500
_DEFINITION = re.compile(r"\n[ \t]*class +(\w+)")


class Files:
    """`place` is a folder or one file. Files come nearest to `checkpoint` first."""

    def __init__(self, place: Path, checkpoint: Path, most: int = MOST_CODE_FILES) -> None:
        self.place, self.checkpoint = place, checkpoint.absolute()
        full = place.expanduser().resolve()
        if not full.is_dir() and not (full.is_file() and full.suffix.lower() in CODE_SUFFIXES):
            raise UsageError(f"--code takes a folder, a .py file or a notebook, and {place} is none of them.")
        self.root = full if full.is_dir() else full.parent
        found, self.other_names = _walk(full, most) if full.is_dir() else ([full], set())
        near = set(checkpoint.resolve().parents)
        found.sort(key=lambda path: (-len(near.intersection(path.parents)), len(path.parts), path))
        self.code = [path for path in found if path.suffix.lower() in CODE_SUFFIXES]
        self.configs = [path for path in found if path.suffix.lower() in _CONFIG_SUFFIXES]
        self.manuals = [path for path in found if path.suffix.lower() in _MANUAL_SUFFIXES]
        self.class_names: dict[ast.ClassDef, tuple[set[str], bool]] = {}  # what `matching` has worked out
        self.config_trees: dict[Path, object] = {}  # and `evidence`
        self._texts: dict[Path, str] = {}
        self._trees: dict[Path, ast.Module] = {}

    def text(self, path: Path) -> str:
        if path not in self._texts:
            self._texts[path] = read_code(path)
        return self._texts[path]

    def tree(self, path: Path) -> ast.Module:
        if path not in self._trees:
            self._trees[path] = parse_code(self.text(path)) or ast.Module([], [])
        return self._trees[path]

    def mentioning(self, names: Iterable[str], most: int) -> list[Path]:
        """The code files with any of these words. Those that name the checkpoint come first."""
        words = set(names)
        pattern = re.compile(rf"\b(?:{'|'.join(map(re.escape, words))})\b")
        found = [p for p in self.code if any(word in self.text(p) for word in words) and pattern.search(self.text(p))]
        return sorted(found, key=lambda path: not self.names_checkpoint(self.text(path)))[:most]

    def names_checkpoint(self, text: str) -> bool:
        name = self.checkpoint.name
        return name in text and bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?!\w)", text))

    def shown(self, path: Path) -> str:
        return os.path.relpath(path, self.root)

    def typed(self, path: Path) -> str:
        """As it is reached from the working folder."""
        return os.path.normpath((self.place if self.place.is_dir() else self.place.parent) / self.shown(path))

    @cached_property
    def class_homes(self) -> dict[str, list[Path]]:
        homes = defaultdict(list)
        for path in self.code:
            for name in dict.fromkeys(_DEFINITION.findall(f"\n{self.text(path)}")):
                homes[name].append(path)
        return dict(homes)


def _walk(root: Path, most: int) -> tuple[list[Path], set[str]]:
    """The code and config files, and the names of the other files."""
    found: list[Path] = []
    others: set[str] = set()
    pending = deque([root])
    code_files = seen = 0
    while pending:
        folder = pending.popleft()
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except OSError:
            continue
        names = {entry.name for entry in entries}
        own_code = sum(name.lower().endswith(CODE_SUFFIXES) for name in names)
        is_data = not own_code and (len(names) > _MANY_ENTRIES or folder.name.lower() in _DATA_NAMES)
        if folder != root and (is_data or names & _ENVIRONMENT_MARKS):
            continue
        code_files, seen = code_files + own_code, seen + len(names)
        if code_files > most or seen > most * _ENTRIES_PER_CODE_FILE:
            raise UsageError(
                f"{root} holds more than {most:,} code files, or {most * _ENTRIES_PER_CODE_FILE:,} of any kind.\n"
                "Give --code the folder or the file that defines the model."
            )
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _NEVER_CODE:
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append(Path(entry.path))
            elif (largest := _LARGEST.get(Path(entry.name).suffix.lower())) is None:
                others.add(entry.name)
            elif entry.is_file() and entry.stat().st_size <= largest:
                found.append(Path(entry.path))
    return found, others
