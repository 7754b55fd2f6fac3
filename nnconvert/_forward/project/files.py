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
_MOST_MANUALS = 200
_DEFINITION = re.compile(r"\n[ \t]*class +(\w+)")


class Files:
    """`place` is a folder or one file. Files come nearest to `checkpoint` first."""

    def __init__(self, place: Path, checkpoint: Path, most: int = MOST_CODE_FILES) -> None:
        self.place, self.checkpoint = place, checkpoint.absolute()
        full = place.expanduser().resolve()
        if not full.is_dir() and not (full.is_file() and full.suffix.lower() in CODE_SUFFIXES):
            raise UsageError(f"--code takes a folder, a .py file or a notebook, and {place} is none of them.")
        self.root = full if full.is_dir() else full.parent
        found, self.other_names = _walk(full, most) if full.is_dir() else ([full], {})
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
        # A pattern that starts with its word, not with the boundary, is searched many times faster.
        patterns = [re.compile(rf"{word}(?<!\w{word})\b") for word in map(re.escape, set(names))]
        found = [path for path in self.code if any(pattern.search(self.text(path)) for pattern in patterns)]
        return sorted(found, key=lambda path: not self.names_checkpoint(self.text(path)))[:most]

    def names_checkpoint(self, text: str) -> bool:
        name = self.checkpoint.name
        return name in text and bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?!\w)", text))

    @cached_property
    def own_folder(self) -> str:
        """Where the project has several files of the checkpoint's name, the end of the path that tells it apart."""
        folder = self.checkpoint.resolve().parent
        others = [other for other in self.other_names.get(self.checkpoint.name, ()) if other != folder]
        for count in (
            range(1, len(folder.parts) - len(self.root.parts) + 1) if others and self.root in folder.parents else ()
        ):
            if all(other.parts[-count:] != folder.parts[-count:] for other in others):
                return "/".join(folder.parts[-count:])
        return ""

    @cached_property
    def commands(self) -> list[str]:
        """The lines of READMEs and shell scripts that run Python on the checkpoint, or on the folder that marks it."""
        texts = (self.text(path).replace("\\\n", " ") for path in self.manuals[:_MOST_MANUALS])
        lines = [line for text in texts for line in text.splitlines() if "python" in line]
        in_folder = re.compile(
            rf"(?<![\w.-]){re.escape(self.own_folder)}(?:/?(?![\w./-])|/{re.escape(self.checkpoint.name)})"
        )
        marked = [line for line in lines if self.own_folder and in_folder.search(line)]
        return marked or [line for line in lines if self.names_checkpoint(line)]

    def is_run_on_checkpoint(self, script: Path) -> bool:
        """By a command that tells the checkpoint from its namesakes."""
        lines = [line for line in self.commands if self.own_folder in line] if self.own_folder else []
        return any(re.search(rf"(?<![\w.-]){re.escape(script.name)}\b", line) for line in lines)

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


def _walk(root: Path, most: int) -> tuple[list[Path], dict[str, list[Path]]]:
    """The code and config files, and the names of the other files with the folders that hold one."""
    found: list[Path] = []
    others: dict[str, list[Path]] = {}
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
                others.setdefault(entry.name, []).append(folder)
            elif entry.is_file() and entry.stat().st_size <= largest:
                found.append(Path(entry.path))
    return found, others
