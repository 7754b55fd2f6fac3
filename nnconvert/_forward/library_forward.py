"""Has transformers or timm build the model that a config names, and gives its Forward."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nnconvert._errors import UnsupportedError, blaming
from nnconvert._formats.detect import read_contents
from nnconvert._formats.folders import model_files, visible
from nnconvert._forward.built_model import ModelOrigin, UserModel
from nnconvert._forward.from_config import Candidates, ConfigForward
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.named import Named, kv_cache_error, sentence_modules, side_config
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.inputs import InputSpec
from nnconvert._model.selection import select
from nnconvert._model.source import Source
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.hub.calls import ModelCall, SentenceCall
from nnconvert._runtime.hub.choice import first_that_runs
from nnconvert._runtime.hub.generation import has_decoder, with_cache, with_decoder_input
from nnconvert._runtime.hub.inputs import candidates
from nnconvert._runtime.hub.library_model import Interface, SideFiles
from nnconvert._runtime.hub.sentence import ALONE, SentenceModule, build_sentence_modules
from nnconvert._runtime.hub.timm_model import build_timm, timm_interfaces
from nnconvert._runtime.hub.transformers_model import build_transformers, require_unused
from nnconvert._runtime.load_pretrained import Loaded


def library_forward(
    checkpoint: Checkpoint, named: Named, code: ModelCode, inputs: Sequence[InputSpec] | None
) -> ConfigForward:
    if named.library == "transformers":
        model, notes, interfaces = _by_transformers(checkpoint, named, code, inputs)
        factory = f"{type(model).__module__.partition('.')[0]}:{type(model).__name__}"
    elif code.kv_cache:
        raise kv_cache_error()
    else:
        model, notes = build_timm(named.config, checkpoint.tensors)
        interfaces = timm_interfaces(model, named.config, code.method or "forward").copy
        factory = f"timm.models:{named.config['architecture']}"
    return ConfigForward(checkpoint, UserModel(model, notes, ModelOrigin(factory, {}, {})), code, interfaces)


def _by_transformers(
    checkpoint: Checkpoint, named: Named, code: ModelCode, inputs: Sequence[InputSpec] | None
) -> tuple[Any, list[str], Candidates]:
    home = checkpoint.contents.home
    folder, prefix = (home.child(named.part), f"{named.part}.") if named.part else (home, "")
    tensors = {name.removeprefix(prefix): t for name, t in checkpoint.tensors.items() if name.startswith(prefix)}
    after = _modules_after_transformer(checkpoint)
    trusted: Path | None = folder.path if code.trust_code and not folder.is_remote else None
    built = build_transformers(named.config, tensors, headless=bool(after), trusted_code=trusted)
    if after:
        built = _with_sentence_modules(built, after, side_config(home, "config_sentence_transformers.json"))
    call = (SentenceCall if after else ModelCall)(built.model, code.method or "forward")
    processor = side_config(folder, "processor_config.json")
    preprocessor = side_config(folder, "preprocessor_config.json") or processor.get("image_processor") or {}
    with guarded("reading its configs"):
        found = list(candidates(call, SideFiles(side_config(folder, "tokenizer_config.json"), preprocessor)))
    found = list(map(with_decoder_input, found)) if has_decoder(call) else found
    found = found or [Interface(call, [])]  # all inputs have to be typed
    if code.kv_cache:
        found = [with_cache(first_that_runs(found, None))]
    if built.missing:
        require_unused(built.missing, first_that_runs(found, inputs))
    return built.model, built.notes, found.copy


def _modules_after_transformer(checkpoint: Checkpoint) -> list[SentenceModule]:
    modules = list(_sentence_modules(checkpoint))
    if modules and modules[0].kind != "Transformer":
        raise UnsupportedError(
            f"its modules.json starts with {modules[0].type}, which is no plain Transformer.\n{ALONE}"
        )
    return modules[1:]


def _sentence_modules(checkpoint: Checkpoint) -> Iterator[SentenceModule]:
    for position, entry in enumerate(sentence_modules(checkpoint)):
        module = SentenceModule(str(entry.get("type")), {}, {})
        folder = checkpoint.contents.home.child(str(entry.get("path"))) if position and entry.get("path") else None
        if folder and folder.is_folder():  # a module without settings may have none
            module = module._replace(config=side_config(folder, "config.json"), tensors=_weights_in(folder))
        yield module


def _weights_in(folder: Source) -> dict[str, Any]:
    if not model_files(entry.shown_as for entry in visible(folder)):
        return {}
    with blaming(folder.shown_as):
        return select(folder.shown_as, read_contents(folder.shown_as), None, all_tensors=False).tensors


def _with_sentence_modules(built: Loaded, modules: list[SentenceModule], settings: dict[str, Any]) -> Loaded:
    model, notes = built.model, list(built.notes)
    model.sentence_modules = build_sentence_modules(modules, settings.get("truncate_dim"))
    if any(name.startswith("pooler.") for name in built.missing):
        model.pooler = None  # no embedding uses it, so many are saved without
    if prompt := settings.get("default_prompt_name"):
        notes.append(f"sentence-transformers puts its {prompt} prompt before each text. Do so when you tokenize.")
    if modules[0].config.get("include_prompt") is False:
        notes.append("sentence_embedding pools all tokens, while sentence-transformers leaves out a prompt's.")
    return built._replace(notes=notes)
