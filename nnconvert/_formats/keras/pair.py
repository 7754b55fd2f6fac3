"""A Keras model from the file that was named, and from the other half if that file holds only one."""

from contextlib import suppress
from functools import partial
from typing import Any

from nnconvert._errors import NnconvertError, UnreadableError, UsageError
from nnconvert._formats import damage, keras
from nnconvert._formats.keras.rates import describe_training, read_rates
from nnconvert._formats.keras.risks import read_risks
from nnconvert._formats.keras.saved import Saved, build_model, keeps_order, optimizer_state, read_saved, weights_alone
from nnconvert._formats.keras.variables import variables
from nnconvert._formats.parsing import pairs
from nnconvert._model.checkpoint import Contents
from nnconvert._model.module import Module
from nnconvert._model.source import Source
from nnconvert._wording import shape_text

_WEIGHT_SUFFIXES = (".h5", ".hdf5", ".hdf", ".weights")
_MOST_CANDIDATES = 20


def read_pair(source: Source, weights: Source | None, graph: Source | None) -> Contents:
    named = read_saved(source)
    if weights and graph:
        raise UsageError("FILE is one half of the model. Name only the other, with --weights or --graph.")
    if named.top is None or named.document is None:
        pairs.check_companions(named.top is None, weights, graph)
    if weights:
        return _contents(named, *_fitted(named, read_saved(weights)))
    if graph:
        return _contents(named, *_fitted(read_saved(graph), named))
    if named.document is not None and named.top is not None:
        return _contents(named, named, named, build_model(named, named))
    return _with_neighbour(named)


def _fitted(described: Saved, stored: Saved) -> tuple[Saved, Saved, Module]:
    if described.document is None:
        raise UsageError(f"{described.source.name} describes no model. Name the JSON that to_json() wrote.")
    model = build_model(described, stored)
    for path, layer in model.named_modules():
        if problem := _misfit(layer):
            raise UsageError(
                f"the weights in {stored.source.name} are not those of {described.source.name}: "
                f"{f'layer {path}' if path else 'the model'} {problem}."
            )
    return described, stored, model


def _misfit(layer: Module) -> str | None:
    """Why a layer's weights cannot be its own. A class that is not Keras's may have any."""
    kernel, width = layer.parameters.get("kernel"), layer.attributes.get("units") or layer.attributes.get("filters")
    if kernel and width and "recurrent_kernel" not in layer.parameters and width not in kernel.shape[-2:]:
        return f"has {str(width)[:20]} outputs, and a kernel of {shape_text(kernel.shape)}"
    is_innermost = not any("problem" in part.attributes for part in layer.children.values())
    problem: str | None = layer.attributes.get("problem")
    return problem if problem and is_innermost and variables(layer) else None


def _with_neighbour(named: Saved) -> Contents:
    is_graph = named.top is None
    flag = "weights" if is_graph else "graph"
    fitting, misfits = [], []
    for candidate in _candidates(named.source, is_graph):
        try:
            other = read_saved(candidate)
            fitting.append(_fitted(named, other) if is_graph else _fitted(other, named))
        except (NnconvertError, RecursionError, *damage.MALFORMED) as error:
            misfits.append(f"{candidate.name} was left: {error.args[0] if error.args else 'it is malformed.'}")
    others = [(stored if is_graph else described).source for described, stored, _ in fitting]
    if len(fitting) == 1:
        contents = _contents(named, *fitting[0])
        contents.notes.append(f"read with {others[0].name}, which lies beside it and fits")
        return contents
    reasons = [pairs.several_fit(others, flag)] if fitting else misfits[:1]
    if is_graph:
        advice = reasons[0] if reasons else "Name the file with the weights, or give it as --weights"
        raise UnreadableError(f"this is a Keras model's JSON, with no weights. {advice.rstrip('.')}.")
    contents = _contents(named, named, named, weights_alone(named))
    contents.keeps_order = keeps_order(named)
    contents.notes += reasons
    return contents


def _candidates(source: Source, is_graph: bool) -> list[Source]:
    """The neighbours of the other kind; of those, the nearest in name."""
    found = []
    with suppress(UnreadableError):
        for entry in pairs.files_beside(source, _WEIGHT_SUFFIXES if is_graph else (".json",)):
            with suppress(UnreadableError):
                found += [entry] if (keras.is_hdf5 if is_graph else keras.is_json)(entry) else []
    nearest = max((pairs.shared_name_length(entry, source) for entry in found), default=0)
    found = [entry for entry in found if pairs.shared_name_length(entry, source) == nearest]
    return found if len(found) <= _MOST_CANDIDATES else []


def _contents(named: Saved, described: Saved, stored: Saved, model: Module) -> Contents:
    metadata: dict[str, Any] = stored.facts | described.facts
    version = metadata.pop("keras_version", None)
    training = metadata.pop("training_config", None) or (described.document or {}).get("compile_config")
    optimizer = optimizer_state(stored)
    classes = (layer.class_name for _, layer in model.named_modules() if layer.attributes.get("kind"))
    return Contents(
        stored.format,
        {"model": model, "optimizer": optimizer} if optimizer else model,
        list(dict.fromkeys(each.source.shown_as for each in (named, described, stored))),
        f"Keras {version}" if version else None,
        metadata | describe_training(training),
        references=list(dict.fromkeys(classes)),
        notes=list(stored.notes),
        has_state_dicts=False,
        read_rates=partial(read_rates, training) if described.document else None,
        read_risks=partial(read_risks, described.document, stored.document, training),
        why_no_rates="Keras's weights alone do not record which layers are frozen, or any learning rate",
    )
