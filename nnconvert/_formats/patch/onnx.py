"""The changes to an ONNX model that alter lengths, and so need the whole message in memory."""

from collections.abc import Mapping
from pathlib import Path

import onnx

from nnconvert._errors import UnsupportedError
from nnconvert._formats.onnx.proto import named_tensors, set_values
from nnconvert._formats.patch.edits import Edit
from nnconvert._model.source import Source


def rewrite_model(path: Path, edits: list[Edit], old_folder: Path, new_names: Mapping[Path, str]) -> None:
    """Stores `edits`, which were lists of numbers, as raw bytes, and points to the data files' new names."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    pending = {edit.name: edit.values for edit in edits}
    for name, tensor in named_tensors(model):
        if name in pending and tensor.data_location != onnx.TensorProto.EXTERNAL:
            set_values(tensor, pending.pop(name))
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = _new_location(entry.value, old_folder, new_names)
    if pending:
        raise UnsupportedError(
            f"{next(iter(pending))} is sparse, or lies in a branch, and cannot be replaced. "
            "Add --safetensors or --pth to write just the weights."
        )
    path.write_bytes(model.SerializeToString())


def _new_location(location: str, old_folder: Path, new_names: Mapping[Path, str]) -> str:
    name = new_names.get(Source(old_folder).child(location).shown_as)
    if name is None:
        raise UnsupportedError(f"its data file {location!r} is missing. Put that file beside it, under that name.")
    return name
