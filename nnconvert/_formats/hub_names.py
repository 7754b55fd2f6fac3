"""The file names under which transformers, PEFT, diffusers and OpenCLIP look for weights."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple


class Family(NamedTuple):
    """A library's name for a safetensors file and for a pickle, without the extension."""

    safetensors: str
    bin: str


TRANSFORMERS = Family("model", "pytorch_model")
ADAPTER = Family("adapter_model", "adapter_model")
DIFFUSERS = Family("diffusion_pytorch_model", "diffusion_pytorch_model")
# In the order in which a folder's model is looked for.
_FAMILIES = (
    *(TRANSFORMERS, ADAPTER, DIFFUSERS),
    Family("pytorch_lora_weights", "pytorch_lora_weights"),
    Family("open_clip_model", "open_clip_pytorch_model"),
)
_INDEX_ENDING = r"(?i)\.index(\.[^.]+)?\.json$"
# Old releases of diffusers put the variant between the extension and `.index`.
_NAME = r"(\w+)(?:\.([\w-]+))?\.(safetensors|bin)(?:(?:\.([\w-]+))?\.index(?:\.([\w-]+))?\.json)?"


class HubName(NamedTuple):
    family: Family
    extension: str  # 'safetensors' or 'bin'
    variant: str | None = None  # such as 'fp16'

    @property
    def file(self) -> str:
        return ".".join(filter(None, [getattr(self.family, self.extension), self.variant, self.extension]))

    @property
    def index_file(self) -> str:
        return ".".join(filter(None, [self._replace(variant=None).file, "index", self.variant, "json"]))

    @property
    def rank(self) -> tuple[int, bool]:
        """Of two files, the libraries take the lower."""
        return _FAMILIES.index(self.family), self.extension == "bin"


def hub_name(name: str) -> HubName | None:
    """What the name of a weight file or of its index says; None if no library looks for it."""
    parts = re.fullmatch(_NAME, name)
    if not parts or "-of-" in name:
        return None
    stem, extension, variant = parts[1].lower(), parts[3], parts[2] or parts[4] or parts[5]
    family = next((family for family in _FAMILIES if getattr(family, extension) == stem), None)
    return HubName(family, extension, variant) if family else None


def is_index(name: str) -> bool:
    return re.search(_INDEX_ENDING, name) is not None


def without_index(name: str) -> str:
    """The name that the weights of an index would have in one file. Any other name is left as it is."""
    path = PurePosixPath(name)
    known = hub_name(path.name) if is_index(name) else None
    return str(path.with_name(known.file)) if known else re.sub(_INDEX_ENDING, "", name)


def index_name(name: str) -> str:
    """The name of the index for weights that would be `name` in one file."""
    path = PurePosixPath(name)
    known = hub_name(path.name)
    return str(path.with_name(known.index_file)) if known else f"{name}.index.json"
