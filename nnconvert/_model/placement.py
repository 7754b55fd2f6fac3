"""Which stored tensor goes to which place of a model, and which ones a model can do without."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nnconvert._model.names import without_wrappers
from nnconvert._model.tensor import Shape, Tensor

COUNTER = "num_batches_tracked"  # older releases lack it, and evaluation never reads it
_DEEPEST_PART = 6
_TRAINING_AID = re.compile(r"(?i)(^|[._])(loss(es|_?fn|_?func)?|criteri(on|a)|metrics?|lpips|perceptual)[._]")
_SECOND_COPY = re.compile(r"(?i)(^|[._])((ema|swa|teacher)[._]|(shadow|target(_?net(work)?|_model)?|avg_model)\.)")
_LEARNT_LEAF = re.compile(
    r"(?i)weight|bias|running_(mean|var)|gamma|beta|alpha|scale|gain|temperature|embed|token|lora|^[wb]\d*$"
)
_DERIVED_LEAF = re.compile(r"(?i)mask|grid|index|_ids$|freq|cache|window|^pe$|^total_(ops|params)$|^masked_bias$")


class Placement(NamedTuple):
    prefix: str  # of the part of the file that was taken
    names: dict[str, str]  # the model's name for each stored tensor of that part, which the model may lack
    rivals: list[str]  # the prefixes of other parts that fit as well


def place_tensors(tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape], places: Collection[str]) -> Placement:
    """Takes the part of the file that fills most `places`. `shapes` holds those whose size is known."""
    unwrapped = {without_wrappers(place): place for place in places}
    bare = {name: without_wrappers(name) for name in tensors}
    filled: dict[str, set[str]] = {"": set()}
    exact: Counter[str] = Counter()
    for name, short in bare.items():
        steps = short.split(".")
        for depth in range(min(len(steps), _DEEPEST_PART + 1)):
            if place := unwrapped.get(".".join(steps[depth:])):
                prefix = "".join(f"{step}." for step in steps[:depth])
                filled.setdefault(prefix, set()).add(place)
                exact[prefix] += shapes.get(place) == tensors[name].shape
    if sum(name in places for name in tensors) >= max(map(len, filled.values())):
        return Placement("", {name: name for name in tensors}, [])

    def merit(prefix: str) -> tuple[int, bool, int, bool]:
        return len(filled[prefix]), not prefix, exact[prefix], not is_beside_the_model(prefix)

    best = max(filled, key=merit)
    inside = {name: short.removeprefix(best) for name, short in bare.items() if short.startswith(best)}
    names = {name: unwrapped.get(short, short) for name, short in inside.items()}
    return Placement(best, names, [prefix for prefix in filled if prefix != best and merit(prefix) == merit(best)])


def is_beside_the_model(name: str) -> bool:
    """A loss, a metric, or a second copy such as a moving average."""
    return bool(_TRAINING_AID.search(name) or _SECOND_COPY.search(name))


def is_spare(name: str, tensor: Tensor) -> bool:
    """A loss's tensor, a counter or a buffer; not what looks like a learnt layer."""
    path, _, leaf = name.rpartition(".")
    if is_beside_the_model(f"{path.partition('.')[0]}.") or leaf == COUNTER:
        return True
    if tensor.requires_grad:
        return False
    if _DERIVED_LEAF.search(leaf) and not leaf.startswith("weight") and "token" not in leaf:
        return True
    return not _LEARNT_LEAF.search(leaf) and (tensor.dtype.kind != "float" or sum(n > 1 for n in tensor.shape) < 2)
