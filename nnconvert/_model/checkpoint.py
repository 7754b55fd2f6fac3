"""What a reader finds in a file, and the weights that were chosen from it."""

from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nnconvert._model.address import source_of
from nnconvert._model.metadata import describe_metadata
from nnconvert._model.module import Module, is_running_statistic, join, tree_from_names, tree_with_tensors
from nnconvert._model.risks import Risk, unstated_risks
from nnconvert._model.source import Source
from nnconvert._model.tensor import Tensor
from nnconvert._wording import suggestion

if TYPE_CHECKING:
    from nnconvert._model.rates import Rates


class TensorUses(NamedTuple):
    """What a file with no module tree tells about its tensors, by name."""

    transposed: dict[str, bool]  # whether a layer's matrix is stored as [in, out]
    implied_names: dict[str, str]  # for a name that is not torch.nn's, the one that it would have there
    settings: set[str]  # what only configures an operator


class Conversion(NamedTuple):
    """What a format's converter did to one tensor."""

    original_name: str
    undo: Callable[[Tensor], Tensor] = lambda tensor: tensor
    redo: Callable[[Tensor], Tensor] = lambda tensor: tensor


@dataclass(eq=False, repr=False)
class Contents:
    """All that a file holds. `root` nests dicts, lists, tuples, plain values, Records, Modules and Tensors."""

    format: str
    root: Any
    files: list[Path]  # every file that it is read from, the main one first
    writer: str | None = None  # the program and release, as far as the file tells
    metadata: dict[str, Any] = field(default_factory=dict)  # header facts outside `root`, as JSON values
    references: list[str] = field(default_factory=list)  # the classes and functions that it names
    notes: list[str] = field(default_factory=list)
    unpacked: Source | None = None  # the temporary copy, where the main file is an archive around the model
    folder: Source | None = None  # the folder that it was found in, unless the user named the file itself
    parts: dict[str, "Contents"] = field(default_factory=dict)  # a pipeline's models, by their sub-folder
    training_state: dict[str, Any] = field(default_factory=dict)  # what a trainer saved in other files

    # What the reader states about its format, so that no command has to ask which one it is.
    keeps_order: bool = True  # false where the format does not keep the tensors in the model's order
    has_state_dicts: bool = True  # false where a model is always a Module, so that tables beside one are training state
    is_exported_graph: bool = False  # an exporter made up names, listed constants as weights, and may have folded norms
    portable_metadata: dict[str, str] = field(default_factory=dict)  # what a weight writer may carry on
    read_risks: Callable[[], Iterable[Risk]] = unstated_risks  # what loading it with its own framework would run
    read_uses: Callable[["Checkpoint"], TensorUses] | None = None
    # Given some of its tensors' names, and those of the model that they are to be paired with.
    read_conversions: Callable[[Collection[str], Collection[str]], dict[str, Conversion]] | None = None
    read_rates: Callable[["Checkpoint"], list["Rates"]] | None = None  # of two scales for a tensor, the later holds
    why_no_rates: str = "the file holds no optimizer, so it does not record learning rates"

    @property
    def config(self) -> dict[str, Any]:
        """The config.json of the folder that it was found in; empty if there is none."""
        config = self.metadata.get("config")
        return config if isinstance(config, dict) else {}

    @property
    def home(self) -> Source:
        """The folder in which its config would lie."""
        return self.folder or source_of(self.files[0]).parent

    @property
    def main_file(self) -> Path:
        """What another loader is to be given. A remote one is downloaded, and its side files beside it."""
        if self.unpacked:
            return self.unpacked.local_path()
        copies = [source.local_path() for source in map(source_of, self.files) if source.is_remote]
        return (copies or self.files)[0]


@dataclass(eq=False, repr=False)
class Checkpoint:
    """An opened model file. No weights have been read yet, and there is nothing to close."""

    path: Path
    contents: Contents
    key: str | None  # where in the file the weights sit; None for the top
    tensors: dict[str, Tensor]
    stored_module: Module | None  # None for a bare state dict
    part: str | None = None  # the sub-module that it was narrowed to; names are relative to it
    match: str | None = None  # the glob that it was narrowed by
    others: dict[str, int] = field(default_factory=dict)  # keys that were left, with their tensor counts
    file_tensors: dict[str, Tensor] | None = None  # `tensors` as they were read, once `with_tensors` has set others
    unnarrowed: dict[str, Tensor] | None = None  # `tensors` before --module or --match took a part

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, {self.format}, {len(self.tensors)} tensors)"

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise KeyError(f"there is no tensor {name!r}.{suggestion(str(name), self.tensors)}")
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __bool__(self) -> bool:
        """True even without tensors, as for any opened file."""
        return True

    def keys(self) -> KeysView[str]:
        return self.tensors.keys()

    def values(self) -> ValuesView[Tensor]:
        return self.tensors.values()

    def items(self) -> ItemsView[str, Tensor]:
        return self.tensors.items()

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The header's facts and what was saved beside the weights, as plain values. Large ones are abbreviated."""
        return describe_metadata(self)

    @property
    def format(self) -> str:
        return self.contents.format

    @property
    def is_changed(self) -> bool:
        """True if `tensors` are no longer the file's, so that whatever loads the file itself would get others."""
        return self.file_tensors is not None and self.file_tensors != self.tensors

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Checkpoint":
        """A checkpoint with `tensors` in place of all of these, in its module tree too.

        Under other names, or with more or fewer, they no longer fit the stored layers, and become a bare state dict.
        """
        tree = None
        if self.stored_module and tensors.keys() == self.tensors.keys():
            tree = tree_with_tensors(self.stored_module, tensors)
        as_read = self.tensors if self.file_tensors is None else self.file_tensors
        return replace(self, tensors=dict(tensors), stored_module=tree, file_tensors=as_read)

    @cached_property
    def module(self) -> Module:
        """The stored module tree, or the one that the tensors' names imply."""
        return self.stored_module or tree_from_names(self.tensors)

    @cached_property
    def buffer_names(self) -> frozenset[str]:
        """The tensors that are not trained. Of a bare state dict only the running statistics are known."""
        if self.stored_module is None:
            return frozenset(filter(is_running_statistic, self.tensors))
        return frozenset(join(path, leaf) for path, module in self._modules for leaf in module.buffers)

    @cached_property
    def _modules(self) -> list[tuple[str, Module]]:
        return list(self.module.named_modules())

    def named_modules(self) -> list[tuple[str, Module]]:
        """Every module with its dotted name, the top one first, under ''."""
        return list(self._modules)

    def parameter_dict(self) -> dict[str, Tensor]:
        """Parameters and buffers by name, as in a state dict."""
        return dict(self.tensors)
