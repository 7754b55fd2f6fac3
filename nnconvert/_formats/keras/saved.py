"""What one Keras file holds, and the model that a description and its weights make together."""

from dataclasses import dataclass, field
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnreadableError, blaming, damaged
from nnconvert._formats import keras
from nnconvert._formats.foreign import refuse_failed_download
from nnconvert._formats.keras import by_name, by_position
from nnconvert._formats.keras.config import Writer, read_module
from nnconvert._formats.keras.hdf5 import Group, read_hdf5
from nnconvert._formats.keras.variables import add_projections, hold_by_path
from nnconvert._formats.parsing.budget import parse_json
from nnconvert._formats.parsing.zip_archive import Member
from nnconvert._formats.wrappers import Unpacked
from nnconvert._model.module import Module
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Tensor


@dataclass
class Saved:
    source: Source
    format: str
    document: Any = None  # the model's description
    top: Group | None = None  # the HDF5 data
    facts: dict[str, Any] = field(default_factory=dict)  # keras_version, backend, date_saved, training_config
    notes: list[str] = field(default_factory=list)


def read_saved(source: Source) -> Saved:
    with blaming(source.shown_as):
        if keras.is_hdf5(source):
            return _read_h5(source)
        if members := keras.zip_members(source):
            return _read_zip(source, members)
        refuse_failed_download(source)
        if not keras.is_json(source):
            raise UnreadableError("this is no Keras file: neither HDF5, nor a .keras zip, nor a model's JSON.")
        _limits.HEADER_BYTES.check(source.size)
        document = _parsed(source.read(0, source.size), "the model's JSON")
        return Saved(source, "keras-json", document, facts=_texts(document, "keras_version", "backend"))


def _read_h5(source: Source) -> Saved:
    saved = Saved(source, "keras-h5")
    saved.top = read_hdf5(FileStorage(source, 0, source.size), saved.notes)
    attributes = saved.top.attributes
    saved.facts = _texts(attributes, "keras_version", "backend")
    if "model_config" in attributes:
        saved.document = _parsed(attributes["model_config"], "the model's description")
    if "training_config" in attributes:
        saved.facts["training_config"] = _parsed(attributes["training_config"], "its training settings")
    return saved


def _read_zip(source: Source, members: dict[str, Member]) -> Saved:
    saved = Saved(source, "keras", _parsed_member(members, keras.CONFIG))
    if "metadata.json" in members:
        saved.facts = _texts(_parsed_member(members, "metadata.json"), "keras_version", "date_saved")
    storage = members[keras.WEIGHTS].storage
    if not isinstance(storage, FileStorage):
        unpacked = Unpacked(storage.chunks(0, storage.nbytes), source)
        storage = FileStorage(unpacked, 0, unpacked.size)
    saved.top = read_hdf5(storage, saved.notes)
    return saved


def _parsed_member(members: dict[str, Member], name: str) -> Any:
    storage = members[name].storage
    _limits.HEADER_BYTES.check(storage.nbytes)
    return _parsed(b"".join(storage.chunks(0, storage.nbytes)), name)


def _parsed(text: str | bytes, what: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise damaged(f"{what} cannot be parsed ({error})") from None


def _texts(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: table[key][:100] for key in keys if isinstance(table.get(key), str)}


def build_model(described: Saved, stored: Saved) -> Module:
    """The layers of `described`, with the weights of `stored`. Where those do not fit, a layer has a `problem`."""
    facts = stored.facts | described.facts
    model = read_module(described.document, Writer(facts.get("keras_version"), facts.get("backend")))
    add_projections(model)
    group = _weights(stored)
    if by_name.has_named_layers(group):
        by_name.fill(model, by_name.stored_layers(group))
        suffix = ".h5"
    else:
        by_position.fill(model, group)
        suffix = ".keras" if stored.format == "keras" else ".weights.h5"
    model.attributes["saved"] = described.document, stored.source, suffix
    return model


def weights_alone(stored: Saved) -> Module:
    group = _weights(stored)
    if by_name.has_named_layers(group):
        model = by_name.without_config(by_name.stored_layers(group))
        model.attributes = {"keras_version": "1.0"} | stored.facts  # every later release names itself
        return model
    if by_position.has_positions(group):
        return by_position.without_config(group)
    model = Module("", "keras")
    for path, tensor in group.all_tensors():
        hold_by_path(model, path.split("/"), tensor)
    return model


def keeps_order(stored: Saved) -> bool:
    """Whether the weights alone show the order of the layers."""
    return by_name.has_named_layers(_weights(stored))


def optimizer_state(stored: Saved) -> dict[str, Tensor]:
    groups = stored.top.groups if stored.top else {}
    is_apart = "model_weights" in groups or by_position.has_positions(_weights(stored))
    group = groups.get("optimizer_weights") or groups.get("optimizer")
    return dict(group.all_tensors()) if group and is_apart else {}


def _weights(stored: Saved) -> Group:
    """A copy, since filling a model takes the groups apart."""
    if stored.top is None:
        with blaming(stored.source.shown_as):
            raise UnreadableError("this is a model's JSON, with no weights. Name the file with the weights.")
    top = stored.top.copy()
    return by_position.with_sound_paths(top.groups.get("model_weights", top))
