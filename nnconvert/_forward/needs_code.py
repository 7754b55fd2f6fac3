"""The refusal for a forward pass that the file does not determine: what is missing, and what to type."""

import json
from collections.abc import Iterator

from nnconvert._errors import UnsupportedError
from nnconvert._forward.architectures import Architecture, match_architecture
from nnconvert._forward.project.nearby import nearby_class
from nnconvert._frontends.lower import exportable_parts
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._wording import args_flag, listing, quoted


def is_loadable_by_torch(checkpoint: Checkpoint) -> bool:
    return checkpoint.module.framework in ("pytorch", "torchscript")


def needs_code_error(checkpoint: Checkpoint, error: NeedsCodeError, usage: str) -> UnsupportedError:
    """`usage` is the command that was refused, with {} for the file."""
    if not checkpoint.tensors and checkpoint.stored_module is None:
        hint = f"See --key for {listing(list(checkpoint.others))}" if checkpoint.others else "Name the model's file"
        return UnsupportedError(f"it holds no tensors of a model, and no layers. {hint}.")
    parts = _parts(checkpoint, _for_the_whole(checkpoint, usage))
    if _may_fill_a_torch_class(checkpoint):
        advice = [*_with_code(checkpoint, error, command_for(checkpoint, usage)), *parts]
    else:
        advice = [*parts, *_with_weights_alone(checkpoint)]
    return UnsupportedError("\n".join([error.args[0], *advice]))


def command_for(checkpoint: Checkpoint, usage: str) -> str:
    """The start of a command for the same weights."""
    whole = _for_the_whole(checkpoint, usage)
    return f"{whole} --module {quoted(checkpoint.part)}" if checkpoint.part else whole


def _for_the_whole(checkpoint: Checkpoint, usage: str) -> str:
    key = ["--key", checkpoint.key] if checkpoint.key and checkpoint.others else []
    return " ".join(["nnconvert", usage.format(quoted(checkpoint.path)), *map(quoted, key)])


def _may_fill_a_torch_class(checkpoint: Checkpoint) -> bool:
    """Bare weights may be PyTorch's. Those of another framework's layers have its names and layouts."""
    return checkpoint.module.framework is None or is_loadable_by_torch(checkpoint)


def _with_weights_alone(checkpoint: Checkpoint) -> Iterator[str]:
    if checkpoint.tensors:
        yield "Its weights convert without the forward pass:"
        yield f"  {command_for(checkpoint, 'export {} --safetensors')}"
        yield "If you port the model to PyTorch, `nnconvert copy` fills the port, and --model runs that copy."


def _with_code(checkpoint: Checkpoint, error: NeedsCodeError, command: str) -> Iterator[str]:
    top = checkpoint.module
    architecture = match_architecture(checkpoint.tensors)
    if architecture:
        yield from _as_architecture(architecture, command)
    if top.framework == "torchscript":
        yield "If you trust the file, let torch load and run it:"
        yield f"  {command} --trust-code"
        return
    is_pickled = is_loadable_by_torch(checkpoint)
    if nearby := nearby_class(checkpoint):
        yield f"Its names fit {nearby.name}. If you trust that code, let nnconvert build the model from it:"
        yield f"  {command} --code {quoted(nearby.folder)}"
    if loader := _transformers_flags(checkpoint):
        yield "If transformers is installed, let it build the model from this folder:"
        yield f"  {command} {loader}"
    elif not architecture:
        yield "Name the PyTorch class or function that builds the model:"
        yield f"  {command} --model {_class_spec(checkpoint)} {args_flag({})}"
        if not nearby:
            yield "Or give its project's folder with --code, and nnconvert looks for the class and its arguments."
    if is_pickled and not error.class_name.startswith("__main__."):
        yield "If you trust the file and its code is installed, let torch load it:"
        yield f"  {command} --trust-code"


def _class_spec(checkpoint: Checkpoint) -> str:
    """With the module that a pickle records. A script's own classes record only `__main__`."""
    top = checkpoint.module
    if not is_loadable_by_torch(checkpoint) or top.class_name.startswith("torch.nn."):
        return "FILE.py:Net"
    module = top.class_name.rpartition(".")[0]
    is_importable = all(step.isidentifier() and step != "__main__" for step in module.split("."))
    return quoted(f"{module if is_importable else 'FILE.py'}:{top.type}")


def _transformers_flags(checkpoint: Checkpoint) -> str | None:
    match checkpoint.contents.metadata.get("config"):
        case {"architectures": [str(name), *_]} if name.isidentifier():
            folder = json.dumps([str(checkpoint.contents.files[0].parent)])
            return f"--model transformers:{name}.from_pretrained --args {quoted(folder)}"
    return None


def _as_architecture(architecture: Architecture, command: str) -> Iterator[str]:
    package, _, name = architecture.model.partition(":")
    others = f" (and {listing(architecture.lookalikes)})" if architecture.lookalikes else ""
    yield f"Its names and shapes fit {package.partition('.')[0]}'s {name}{others}. If that is the model:"
    yield f"  {command} {architecture.flags}"
    if "aux_logits" in architecture.args:  # these two scale their input only when built with pretrained weights
        yield 'If it started from torchvision\'s weights, add "transform_input": true to --args.'


def _parts(checkpoint: Checkpoint, command: str) -> Iterator[str]:
    """Those with weights, the largest first."""
    modules = dict(checkpoint.named_modules())
    sizes = {
        join(checkpoint.part or "", name): sum(
            tensor.numel for _, module in modules[name].named_modules() for tensor in module.parameters.values()
        )
        for name in exportable_parts(checkpoint.module)
    }
    if parts := sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True):
        yield f"Parts that need no code: {listing(parts)}. For example:"
        yield f"  {command} --module {quoted(parts[0])}"
