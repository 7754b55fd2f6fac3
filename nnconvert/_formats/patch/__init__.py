"""Writes a copy of a model file in which some tensors have new values, and every other byte is as it was.

A zip is kept sound while its members are overwritten.
"""

import os
import zipfile
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

from nnconvert._errors import UnsupportedError
from nnconvert._formats.folders import MODEL_SUFFIXES
from nnconvert._formats.hub_names import is_index, without_index
from nnconvert._formats.parsing.deflate import DeflatedStorage
from nnconvert._formats.parsing.zip_archive import Member, read_zip, read_zip_range
from nnconvert._formats.patch.edits import Edit, apply_edits, copy_around, stored_edits
from nnconvert._formats.write.companions import copy_companions
from nnconvert._formats.write.output import names_a_folder, staged_folder
from nnconvert._formats.write.paths import replace_earlier_weights
from nnconvert._formats.write.stream import Track
from nnconvert._formats.write.zip_member import add_member
from nnconvert._model.address import source_of
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.source import CHUNK_BYTES, Source
from nnconvert._model.tensor import Tensor

# The formats that hold plain values in place, with those of their extensions that `export` knows too.
_PATCHABLE = {
    "pytorch-zip": (".pth", ".pt"),
    "pytorch-legacy": (".pth", ".pt"),
    "safetensors": (".safetensors",),
    "onnx": (".onnx",),
    "torch7": (),
}
_WAY_OUT = "Add --safetensors or --pth to write just the weights, under its names."


def patched_suffixes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The extensions that are true of a patched copy."""
    return checkpoint.path.suffix.lower(), *_PATCHABLE.get(checkpoint.format, ())


def check_patchable(checkpoint: Checkpoint) -> None:
    for contents in checkpoint.contents.parts.values() or [checkpoint.contents]:
        if contents.format.removesuffix("-shards") not in _PATCHABLE:
            raise UnsupportedError(f"nnconvert cannot put new weights into a {contents.format} file. {_WAY_OUT}")
    if checkpoint.is_changed:
        raise UnsupportedError(f"its tensors are no longer those in its file, so that cannot be patched. {_WAY_OUT}")
    if checkpoint.contents.unpacked or any(part.unpacked for part in checkpoint.contents.parts.values()):
        raise UnsupportedError("the model is inside an archive. Unpack it, or add --safetensors or --pth.")


def write_patched(
    checkpoint: Checkpoint,
    values: Mapping[str, Tensor],
    out: str | os.PathLike[str],
    *,
    force: bool,
    inputs: Iterable[Path],
    track: Track,
    notes: list[str],
) -> list[Path]:
    """Each of `values` has the dtype and shape of the tensor that it replaces. Returns the files written."""
    main, *others = checkpoint.contents.files
    edits = list(stored_edits(checkpoint, values))
    by_file: dict[Path | None, list[Edit]] = {}
    for edit in edits:
        by_file.setdefault(edit.file, []).append(edit)
    encoded = by_file.pop(None, [])
    if encoded and checkpoint.format != "onnx":
        raise UnsupportedError(f"{encoded[0].name} is not stored as plain values, so it cannot be replaced. {_WAY_OUT}")

    folder, names, is_whole = _output_names(checkpoint, out)
    with staged_folder(folder, force=force, inputs=inputs) as stage:
        paths = {file: stage.path(name) for file, name in names.items()}  # every name is checked before the long work
        for model in checkpoint.contents.parts.values() or [checkpoint.contents]:
            name = names[model.files[0]]
            replace_earlier_weights(stage, without_index(name), is_sharded=is_index(name))
        companions = copy_companions(stage, checkpoint.contents, notes) if is_whole else []
        _write_files(paths, by_file, track)
        if checkpoint.format == "onnx" and (encoded or others):
            from nnconvert._formats.patch.onnx import rewrite_model

            rewrite_model(stage.path(names[main]), encoded, main.parent, names)
    return [*(folder / name for name in names.values()), *companions]


def _output_names(checkpoint: Checkpoint, out: str | os.PathLike[str]) -> tuple[Path, dict[Path, str], bool]:
    """The folder to write in, each file's name there, and whether it gets all that goes with the model."""
    contents = checkpoint.contents
    path, (main, *others) = Path(out), contents.files
    names = {file: file.absolute().relative_to(contents.home.path).as_posix() for file in contents.files}
    if contents.parts or checkpoint.format.endswith("-shards"):
        return path, names, True
    if contents.folder and path.suffix.lower() not in MODEL_SUFFIXES:
        return path, {main: names[main]} | _side_file_names(main.name, others), True
    if names_a_folder(out):
        path /= main.name
    return path.parent, {main: path.name} | _side_file_names(path.name, others), False


def _write_files(paths: dict[Path, Path], edits: dict[Path | None, list[Edit]], track: Track) -> None:
    for file, path in paths.items():
        own = edits.get(file.absolute(), [])
        source = own[0].source if own else None
        members = read_zip(source) if source else None
        if source and members:
            moved = copy_archive(source, members, path, own)
            known = apply_edits(path, own, {start: member.storage.start for start, member in moved.items()}, track)
            mend_checksums(path, [(moved[start], known.get(start)) for start in {edit.start for edit in own}])
        else:
            copy_around(source or source_of(file), path, own)
            apply_edits(path, own, {}, track)


def _side_file_names(model: str, side_files: list[Path]) -> dict[Path, str]:
    """ONNX data files are named after the new model, so that it can stand beside the old one."""
    if len(side_files) == 1:
        return {side_files[0]: f"{model}.data"}
    return {file: f"{model}.{number}.data" for number, file in enumerate(side_files)}


_FLAGS_IN_HEADER, _CRC_IN_HEADER, _CRC_IN_DIRECTORY = 6, 14, 16
_HAS_DESCRIPTOR = 0x8
_DESCRIPTOR_MAGIC = b"PK\x07\x08"


def copy_archive(source: Source, members: dict[str, Member], path: Path, edits: list[Edit]) -> dict[int, Member]:
    """Checks each CRC of data that stays, since mending one would hide damage. Returns the new members by old start."""
    storages = {name: member.storage for name, member in members.items()}
    if any(isinstance(storage, DeflatedStorage) for storage in storages.values()):
        with zipfile.ZipFile(path, "w") as archive:
            for name, storage in storages.items():
                add_member(archive, name, storage.nbytes, storage.chunks(0, storage.nbytes))
        inflated = Source(path)
        members = read_zip_range(inflated, 0, inflated.size)
    else:
        replaced = {edit.start for edit in edits if edit.is_whole and edit.is_large}
        for storage in storages.values():
            if storage.start not in replaced:
                deque(storage.chunks(0, storage.nbytes), maxlen=0)
        copy_around(source, path, edits)
    return {storage.start: member for storage, member in zip(storages.values(), members.values(), strict=True)}


def mend_checksums(path: Path, members: list[tuple[Member, int | None]]) -> None:
    """Each member comes with its new CRC, if that is known."""
    with path.open("r+b") as file:
        for member, known in members:
            if member.storage.crc is not None:  # a file that was saved without CRCs stays so
                checksum = _checksum(file, member.storage.start, member.storage.nbytes) if known is None else known
                for position in (member.central_record + _CRC_IN_DIRECTORY, _local_crc_position(file, member)):
                    file.seek(position)
                    file.write(checksum.to_bytes(4, "little"))


def _checksum(file: BinaryIO, start: int, length: int) -> int:
    file.seek(start)
    checksum = 0
    for done in range(0, length, CHUNK_BYTES):
        checksum = crc32(file.read(min(CHUNK_BYTES, length - done)), checksum)
    return checksum


def _local_crc_position(file: BinaryIO, member: Member) -> int:
    """In the member's header or, as torch writes it, in a descriptor after its data."""
    file.seek(member.local_header + _FLAGS_IN_HEADER)
    if not file.read(1)[0] & _HAS_DESCRIPTOR:
        return member.local_header + _CRC_IN_HEADER
    end = file.seek(member.storage.start + member.storage.nbytes)
    return end + len(_DESCRIPTOR_MAGIC) if file.read(4) == _DESCRIPTOR_MAGIC else end
