"""A Hugging Face shard index: JSON whose `weight_map` gives each tensor's file."""

from dataclasses import replace
from functools import lru_cache, partial

from nnconvert import _limits
from nnconvert._errors import UnreadableError, blaming, damaged
from nnconvert._formats.hub_names import is_index
from nnconvert._formats.parsing.budget import parse_json
from nnconvert._formats.table import FORMATS, ReadFile
from nnconvert._model.checkpoint import Contents
from nnconvert._model.risks import joint_risks
from nnconvert._model.source import Source
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing, plural

_SHARD_FORMATS = [row for row in FORMATS if row.reader in ("safetensors", "pytorch")]
_REQUESTS_AT_ONCE = 8


def matches(source: Source) -> bool:
    return bool(_weight_map(source))


def read(source: Source, read_file: ReadFile) -> Contents:
    weight_map = _weight_map(source)
    files = {shard: source.sibling(shard) for shard in dict.fromkeys(weight_map.values())}
    if missing := [shard for shard, file in files.items() if not file.is_file()]:
        raise UnreadableError(
            f"{len(missing)} of {plural(len(files), 'shard')} missing: {listing(missing, 3)}. "
            "Download the rest into the folder of the index."
        )
    distinct = {file.shown_as: file for file in files.values()}
    if source.is_remote:
        _fetch_heads(list(distinct.values()))
    by_path = {path: _read_shard(file, read_file) for path, file in distinct.items()}
    tensors = {}
    for name, shard in weight_map.items():
        tensors[name] = by_path[files[shard].shown_as].root.get(name)
        if tensors[name] is None:
            raise UnreadableError(
                f"the index places {name!r} in {shard}, but it is missing there. "
                "The index and the shards are from different saves; download them again."
            )
    shards = list(by_path.values())
    unlisted = [n for s in shards for n, value in s.root.items() if isinstance(value, Tensor) and n not in tensors]
    notes = [f"{path.name}: {note}" for path, shard in by_path.items() for note in shard.notes]
    if unlisted:
        notes.append(f"the shards also hold {listing(unlisted)}, which the index does not list; left out")
    return replace(
        shards[0],
        format=f"{shards[0].format}-shards",
        root=tensors,
        files=[source.shown_as, *by_path],
        references=list(dict.fromkeys(name for shard in shards for name in shard.references)),
        notes=notes,
        read_risks=partial(joint_risks, {path.name: shard.read_risks for path, shard in by_path.items()}),
    )


@lru_cache(maxsize=1)  # `matches` asks, then `read`
def _weight_map(source: Source) -> dict[str, str]:
    """Each tensor's shard; nothing for a file that is no index."""
    is_json = source.head.translate(None, b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b'{"')
    if not is_json or source.size > _limits.HEADER_BYTES.most:
        return {}
    text = source.read(0, source.size)
    try:
        weight_map = parse_json(text).get("weight_map")
    except ValueError as error:
        if b'"weight_map"' in text or is_index(source.name):
            raise UnreadableError(
                f"this shard index is cut off or is not valid JSON: {error}. Mend it there."
            ) from None
        return {}
    if weight_map is None:
        return {}
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise damaged("its weight_map is empty, or does not map names to files")
    return weight_map


def _fetch_heads(shards: list[Source]) -> None:
    """Side by side, since a large model has a hundred shards and each reply takes its time."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(lambda shard: shard.start(1), shards))


def _read_shard(shard: Source, read_file: ReadFile) -> Contents:
    with blaming(shard.shown_as):
        contents = read_file(shard, _SHARD_FORMATS)
        if not isinstance(contents.root, dict):
            raise UnreadableError("this shard holds no state dict. Check the file names in the index.")
    return contents
