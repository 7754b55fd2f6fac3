"""torch.distributed.checkpoint folders. Each piece of a tensor is a whole torch.save zip inside a shard file."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UnsupportedError, blaming, damaged
from nnconvert._formats.foreign import refuse_failed_download
from nnconvert._formats.parsing.zip_archive import LOCAL_MAGIC
from nnconvert._formats.pytorch.archive import Archive
from nnconvert._formats.pytorch.objects import Objects
from nnconvert._formats.pytorch.tensors import named_dtype
from nnconvert._model.checkpoint import Contents
from nnconvert._model.dtype import DType
from nnconvert._model.source import Source
from nnconvert._model.storage import Bytes, FileStorage
from nnconvert._model.tensor import Shape, Tensor

_MOST_SCANNED_PIECES = 500  # listing a large checkpoint must not wait for a pass over its shards


class _Range(NamedTuple):
    source: Source
    start: int
    length: int


class _Piece(NamedTuple):
    corner: Shape
    shape: Shape
    stored: _Range


def read_distributed(objects: Objects, index: dict[str, Any]) -> Contents:
    shards: dict[str, Source] = {}
    ranges = {
        _address(objects, key.fields["fqn"], key.fields.get("offset")): _range(objects.source, info.fields, shards)
        for key, info in index["storage_data"].items()
    }
    stored_bytes = sum(shard.size for shard in shards.values())
    root: dict[Any, Any] = {}
    paths = index.get("planner_data") or {}
    for name, entry in index["state_dict_metadata"].items():
        if "chunks" in entry.fields:
            value = _tensor(objects, name, entry.fields, ranges)
            _limits.EXPANDED_BYTES.check(value.nbytes - stored_bytes)
        else:
            value = Archive.inside(*ranges[_address(objects, name, None)], objects).unpickle()
        _insert(objects, root, paths.get(name, (name,)), value)
    _expect_pickles(objects, ranges)
    contents = objects.contents("pytorch-distributed", _with_lists(root), "PyTorch")
    contents.files += [shard.path for shard in shards.values()]
    return contents


def _expect_pickles(objects: Objects, ranges: dict[Any, _Range]) -> None:
    """A tensor's pieces are unpickled only when their values are read."""
    pieces = [(name, stored) for (name, corner), stored in ranges.items() if corner is not None]
    if len(pieces) > _MOST_SCANNED_PIECES or objects.source.is_remote:
        objects.log.doubt(f"holds {len(pieces):,} pieces of tensors, each a pickle, which were not read")
    else:
        objects.unread |= {FileStorage(*stored): str(name) for name, stored in pieces}


def _address(objects: Objects, name: str, corner: Shape | None) -> Any:
    return objects.budget.keys([(name, corner)])[0]


def _range(index: Source, info: dict[str, Any], shards: dict[str, Source]) -> _Range:
    if info.get("transform_descriptors"):
        raise UnsupportedError("its shards are compressed by a stream extension. Save it again without one.")
    name, start, length = info["relative_path"], info["offset"], info["length"]
    if not isinstance(name, str) or type(start) is not int or type(length) is not int:
        raise damaged("a piece's place is not a file name and a range")
    if name not in shards:
        shards[name] = index.sibling(name)
        if not shards[name].is_file():
            raise UnreadableError(f"its shard {name} is missing. Copy every rank's files into the folder.")
        refuse_failed_download(shards[name])
        if not shards[name].head.startswith(LOCAL_MAGIC) and shards[name].size:
            raise UnreadableError(
                f"its shard {name} is damaged, or was not saved in the default way. Convert it with dcp_to_torch_save."
            )
    shards[name].require(start, length, "a tensor's data")
    return _Range(shards[name], start, length)


def _tensor(objects: Objects, name: str, entry: dict[str, Any], ranges: dict[Any, _Range]) -> Tensor:
    properties = entry["properties"]
    dtype = named_dtype(properties.fields.get("dtype") or properties.state[0])
    shape = Tensor(dtype, entry["size"], None).shape
    pieces = []
    for chunk in entry["chunks"]:
        corner, size = (Tensor(dtype, chunk.fields[field], None).shape for field in ("offsets", "sizes"))
        address = _address(objects, name, corner)
        if 0 not in size:
            if any(at + count > whole for at, count, whole in zip(corner, size, shape, strict=True)):
                raise damaged(f"a piece of {name} lies outside it")
            pieces.append(_Piece(corner, size, ranges[address]))
    if sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
        raise damaged(f"the pieces of {name} do not add up to the whole, so some are missing")
    pieces.sort(key=lambda piece: piece.corner)
    return Tensor.computed(dtype, shape, partial(_reassemble, dtype, shape, pieces))


def _reassemble(dtype: DType, shape: Shape, pieces: list[_Piece]) -> Iterator[Bytes]:
    if _are_stacked(shape, pieces):
        for piece in pieces:
            yield from _load(piece, dtype).chunks()
        return
    import numpy as np

    loaded = [_load(piece, dtype) for piece in pieces]
    _limits.INFLATED_BYTES.check(math.prod(shape) * dtype.itemsize - sum(s.length for s in {p.stored for p in pieces}))
    whole, is_filled = np.empty(shape, f"V{dtype.itemsize}"), np.zeros(shape, bool)
    for piece, tensor in zip(pieces, loaded, strict=True):
        place = tuple(slice(at, at + count) for at, count in zip(piece.corner, piece.shape, strict=True))
        whole[place] = np.frombuffer(tensor.read(), whole.dtype).reshape(piece.shape)
        is_filled[place] = True
    if not is_filled.all():
        raise damaged("the pieces of a tensor overlap, and leave a gap")
    yield whole.reshape(-1).view(np.uint8).data


def _are_stacked(shape: Shape, pieces: list[_Piece]) -> bool:
    """True where the pieces are runs of whole rows, one after another, which can be streamed."""
    return len(pieces) == 1 or all(
        above.shape[1:] == below.shape[1:] == shape[1:] and above.corner[0] + above.shape[0] == below.corner[0]
        for above, below in pairwise(pieces)
    )


def _load(piece: _Piece, dtype: DType) -> Tensor:
    with blaming(piece.stored.source.shown_as):
        tensor = Archive.inside(*piece.stored).unpickle()
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (dtype, piece.shape):
            raise damaged("a piece of a tensor is not what the checkpoint's index says")
        return tensor


def _insert(objects: Objects, root: dict[Any, Any], path: tuple[Any, ...], value: Any) -> None:
    """Values are boxed, to tell them from the dicts that the paths make."""
    _limits.TREE_DEPTH.check(len(path))
    objects.budget.spend(len(path))
    *parents, last = objects.budget.keys(list(path))
    for step in parents:
        root = root.setdefault(step, {})
    if last in root:
        raise damaged("two of its entries have one path")
    root[last] = (value,)


def _with_lists(node: Any) -> Any:
    """In a path, a number is a place in a list: the keys of dicts were turned to text."""
    if isinstance(node, tuple):
        return node[0]
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}
