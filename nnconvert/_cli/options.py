"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nnconvert._cli.terminal import print_notes
from nnconvert._errors import UsageError
from nnconvert._model import choices
from nnconvert._wording import listing

if TYPE_CHECKING:
    from nnconvert._model.checkpoint import Checkpoint

WHICH = "Which weights"
CODE = "Models that need code"

File = Annotated[Path, typer.Argument(metavar="FILE", help="A model file, folder or address.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace an existing output.")]
AsSafetensors = Annotated[bool, typer.Option("--safetensors", help="Write just the weights.")]
AsPth = Annotated[bool, typer.Option("--pth", help="Write just the weights, as a state dict.")]
Key = Annotated[
    str | None,
    typer.Option("--key", metavar="A.B", help="Take the weights under this key.", rich_help_panel=WHICH),
]
All = Annotated[bool, typer.Option("--all", help="Take every tensor, under its full path.", rich_help_panel=WHICH)]
SubModule = Annotated[
    str | None, typer.Option("--module", metavar="NAME", help="Take only this sub-module.", rich_help_panel=WHICH)
]
Match = Annotated[
    str | None, typer.Option("--match", metavar="GLOB", help="Take only tensors that fit.", rich_help_panel=WHICH)
]
Weights = Annotated[
    Path | None,
    typer.Option("--weights", metavar="FILE", help="The weight file of a model in two files.", rich_help_panel=WHICH),
]
Graph = Annotated[
    Path | None,
    typer.Option("--graph", metavar="FILE", help="Its other file: a prototxt, cfg or JSON.", rich_help_panel=WHICH),
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        metavar="1,3,224,224",
        help="An input's whole shape, batch included, as [NAME=]SIZES[:DTYPE]; once per input.",
    ),
]
Device = Annotated[choices.Device, typer.Option("--device", case_sensitive=False, help="Where to run the model.")]
TakeOutputs = Annotated[
    list[str] | None,
    typer.Option(
        "--take-output", metavar="NAME|INDEX", help="Keep only this output, layer or inner value; repeatable."
    ),
]
IMAGES = "Images"
Mean = Annotated[str | None, typer.Option(metavar="R,G,B", help="Subtract this; from 0 to 1.", rich_help_panel=IMAGES)]
Std = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="Then divide by this; from 0 to 1.", rich_help_panel=IMAGES)
]
PixelRange = Annotated[int | None, typer.Option(metavar="1|255", help="Then multiply by this.", rich_help_panel=IMAGES)]
Bgr = Annotated[bool, typer.Option("--bgr", help="Blue first, in --mean and --std too.", rich_help_panel=IMAGES)]
OutputNames = Annotated[
    str | None, typer.Option("--output-names", metavar="A,B", help="Names for the outputs, in order.")
]
Code = Annotated[
    Path | None,
    typer.Option(
        "--code",
        metavar="PATH",
        help="A folder, .py file or notebook in which to find the model. Its code may run.",
        rich_help_panel=CODE,
    ),
]
Method = Annotated[
    str | None,
    typer.Option("--method", metavar="NAME", help="Call this method in place of forward.", rich_help_panel=CODE),
]
ModelSpec = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="SPEC",
        help="Your class or factory: pkg.mod:Name, file.py:Name, or a JSON file as for build.",
        rich_help_panel=CODE,
    ),
]
ModelArgs = Annotated[
    str | None, typer.Option("--args", metavar="JSON", help="Arguments for the class or factory.", rich_help_panel=CODE)
]
TrustCode = Annotated[
    bool,
    typer.Option("--trust-code", help="Run the code that the model or spec holds or names.", rich_help_panel=CODE),
]


def weights_alone(safetensors: bool, pth: bool) -> Literal["safetensors", "pth"] | None:
    if safetensors and pth:
        raise UsageError("--safetensors and --pth exclude each other. Write one at a time.")
    return "safetensors" if safetensors else "pth" if pth else None


def parse_renames(texts: list[str] | None) -> dict[str, str]:
    """Each REGEX=NEW, split at its last '=', since a pattern may hold one."""
    for text in texts or ():
        if not text.rpartition("=")[0]:
            raise UsageError(f"--rename takes REGEX=NEW, such as '^backbone\\.=encoder.', not {text!r}.")
    return {pattern: new for pattern, _, new in (text.rpartition("=") for text in texts or ())}


def open_and_report(
    file: Path,
    key: str | None = None,
    all_tensors: bool = False,
    module: str | None = None,
    match: str | None = None,
    weights: Path | None = None,
    graph: Path | None = None,
) -> "Checkpoint":
    """Opens FILE and says which weights were taken, and what was left."""
    from nnconvert._formats.open import open_checkpoint

    checkpoint = open_checkpoint(
        file, key=key, all_tensors=all_tensors, module=module, match=match, weights=weights, graph=graph
    )
    taken = f"took the weights under {checkpoint.key!r}" if checkpoint.key else "took the top-level weights"
    left = f"; left {listing(list(checkpoint.others))} (see --key and --all)" if checkpoint.others else ""
    if checkpoint.key or left:
        print_notes([f"{file.name}: {taken}{left}"])
    print_notes(checkpoint.contents.notes)
    return checkpoint
