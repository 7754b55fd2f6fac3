"""What a folder tells about its model beside the weights: configs, its parts, and a Trainer's state."""

from collections.abc import Callable
from typing import Any

from nnconvert import _limits
from nnconvert._errors import NnconvertError, UnreadableError
from nnconvert._formats.parsing.budget import parse_json
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

# Each is kept in the metadata, under its name without `.json`.
_CONFIGS = ("config", "adapter_config", "model_index")
_TRAINER_FACTS = ("epoch", "global_step", "best_metric")


def read_json(file: Source, notes: list[str]) -> Any:
    """The value in a side file; None if there is none. A broken one gets a note, since the weights may be sound."""
    if not file.is_file():
        return None
    try:
        _limits.HEADER_BYTES.check(file.size)
        return parse_json(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        notes.append(f"{file.name} is not valid JSON, and was not used: {error}")
    except UnreadableError as error:
        if file.is_remote:  # the next try may well succeed, and then give another result
            raise
        notes.append(f"{file.name} was not used: {error.args[0]}")
    return None


def read_configs(folder: Source, notes: list[str]) -> dict[str, Any]:
    configs = {name: read_json(folder / f"{name}.json", notes) for name in _CONFIGS}
    return {name: config for name, config in configs.items() if config is not None}


def named_parts(folder: Source) -> list[str]:
    """The sub-folders that a diffusers pipeline or a sentence-transformers model is made of."""
    index, modules = (read_json(folder / name, []) for name in ("model_index.json", "modules.json"))
    names = [name for name, loader in index.items() if isinstance(loader, list)] if isinstance(index, dict) else []
    if isinstance(modules, list):
        names += [module.get("path") for module in modules if isinstance(module, dict)]
    present = {entry.name for entry in folder.entries() if entry.is_folder()} if names else set()
    return list(dict.fromkeys(name for name in names if isinstance(name, str) and name in present))


def add_trainer_state(contents: Contents, folder: Source, read_entry: Callable[[Source], Contents]) -> None:
    """Adds what transformers' Trainer saves beside the weights: its step, its log and its optimizer."""
    state = read_json(folder / "trainer_state.json", contents.notes)
    if not isinstance(state, dict):
        return
    contents.training_state = {key: state[key] for key in _TRAINER_FACTS if state.get(key) is not None}
    if isinstance(log := state.get("log_history"), list):
        entries = [entry for entry in log if isinstance(entry, dict)]
        latest = {key: entry[key] for entry in entries for key in ("loss", "eval_loss") if key in entry}
        contents.training_state |= latest | {"log_history": entries}
    if not (folder / "optimizer.pt").is_file():
        return
    try:
        optimizer = read_entry(folder / "optimizer.pt")
    except NnconvertError as error:
        contents.notes.append(f"optimizer.pt was not used: {error.args[0]}")
        return
    contents.training_state["optimizer"] = optimizer.root
    contents.references = list(dict.fromkeys([*contents.references, *optimizer.references]))
    contents.read_rates = optimizer.read_rates or contents.read_rates
