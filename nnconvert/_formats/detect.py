"""Recognises a file by its content and hands it to its reader."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from nnconvert._errors import UnreadableError, UsageError, blaming, damaged, truncated
from nnconvert._formats import damage
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

# Each has `read(source) -> Contents | None`, where None means "not mine". They are imported as they are tried.
# The order matters: a safetensors file can start like a pickle, and the last three have no magic number, so
# `foreign` must first have turned away the files that are no models.
READERS = ("safetensors", "pytorch", "npz", "gguf", "wrappers", "shards", "foreign", "torch7", "bigdl", "onnx")
_SMALLEST_MODEL = 32


def read_contents(path: Path, weight_file: Path | None = None) -> Contents:
    """Reads the structure of a file or folder, and none of its weights. `weight_file` is BigDL's."""
    with blaming(path), _parsing():
        if weight_file is not None:
            return _read_with_weights(path, weight_file)
        if path.is_dir():
            from nnconvert._formats.folders import read_folder

            return read_folder(path)
        if path.exists() and not path.is_file():
            raise UnreadableError("this is a pipe or a device. Save the model to a file first.")
        return _read_file(Source(path))


def _read_with_weights(path: Path, weight_file: Path) -> Contents:
    from nnconvert._formats import bigdl

    is_other = path.exists() and not path.is_file()
    if not is_other and (contents := bigdl.read(Source(path), weight_file)):
        return contents
    raise UsageError("--weights names a BigDL model's weight file, and this is no BigDL model file. Leave it out.")


def _read_file(source: Source) -> Contents:
    contents = read_source(source)
    if part := re.search(r"-(\d{5})-of-(?!00001)(\d{5})\.", source.path.name):
        contents.notes.append(f"this is part {int(part[1])} of {int(part[2])}; the others' tensors are not included")
    return contents


def read_source(source: Source, readers: tuple[str, ...] = READERS) -> Contents:
    for name in readers:
        try:
            contents: Contents | None = import_module(f"nnconvert._formats.{name}").read(source)
        except UnreadableError as error:
            if name != "foreign":
                damage.add_likely_cause(error, source)
            raise
        if contents is not None:
            contents.notes += damage.suspicions(source)
            return contents
    if source.size < _SMALLEST_MODEL:
        raise truncated(f"its first {_SMALLEST_MODEL} bytes, too early to tell its format")
    raise UnreadableError(
        f"this is no model format that nnconvert knows (it starts {source.head[:16].hex(' ')}). "
        "It reads PyTorch, safetensors, ONNX, npz, GGUF, Torch7 and BigDL."
    )


@contextmanager
def _parsing() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()  # parsers make many objects and no garbage
    try:
        yield
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror or error}.") from None
    except RecursionError:
        raise damaged("its structure is nested too deeply") from None
    except MemoryError:
        raise UnreadableError("its structure is too large for the free memory. If it is sound, free more.") from None
    except damage.MALFORMED as error:
        raise damaged(f"its structure is malformed ({type(error).__name__}: {str(error)[:100]})") from error
    finally:
        if was_collecting:
            gc.enable()
