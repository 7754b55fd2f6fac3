"""What names prove. Their digits carry order; their words do not."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import product
from typing import NamedTuple

from nnconvert._model.names import without_numbers, without_wrappers

Tokens = tuple[str | int, ...]

# What people call the attribute that holds a whole model.
_HOLDERS = frozenset({"model", "base_model", "net", "network", "backbone"})
_MOST_PREFIX_STEPS = 5
_NUMBER = re.compile(r"[0-9]+")
_NUMBER_STEP = re.compile(r"(?<![^.])[0-9]+(?=\.)")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
# `3x3` is a word, and so is `post_attention`, which is no part of the attention.
_TOKEN = re.compile(r"([0-9]+x[0-9]+|(?:pre_|post_)?[^\W\d_]+)|([0-9]{1,18})")
_ORDINALS = {"before": 1, "after": 2}
_SYNONYMS = {
    word: meaning
    for meaning, words in {
        "query": "q wq",
        "key": "k wk",
        "value": "v wv",
        "output": "o wo out",
        "attention": "attn att sa",
        "mlp": "ffn ff feedforward",
        "shortcut": "downsample skip",
        "embedding": "embed embeddings embedder emb wte",
        "position": "pos positions positional wpe",
    }.items()
    for word in words.split()
}
# These say what kind of layer it is, which its shapes say too, and nothing about its place.
LAYER_KINDS = frozenset(
    {"dense", "linear", "lin", "fc", "proj", "conv", "convolution", "norm", "layernorm", "normalization", "bn", "ln"}
)
_GENERIC = LAYER_KINDS | {"model", "net", "layer", "layers", "block", "blocks"}


def tokens(name: str) -> Tokens:
    """'layer1.0.selfAttn' as ('layer', 1, 0, 'self', 'attn')."""
    found = _TOKEN.findall(_WORD_START.sub(".", name).lower())
    return tuple(_ORDINALS.get(word, word) if word else int(digits) for word, digits in found)


def telling_words(name: Tokens) -> set[str]:
    return {_SYNONYMS.get(token, token) for token in name if isinstance(token, str)} - _GENERIC


def numbered_block(name: str) -> str | None:
    """'gpt2.h.3' for 'gpt2.h.3.attn.c_proj.weight', and 'block3' for 'block3.proj.weight'."""
    number = _NUMBER_STEP.search(name) or _NUMBER.search(name)
    return name[: number.end()] if number else None


class _Shortening(NamedTuple):
    names: dict[str, str]  # the full names, by what is left of them
    lost_meaning: bool = False  # a step such as `encoder` is gone, and not only wrappers
    only_numbers: bool = False  # all that is left of its layers' names


def comparable_names(
    first: Collection[str], second: Collection[str], *, strictly: bool = False
) -> tuple[dict[str, str], dict[str, str]]:
    """For each side, its names by what is left of them without the prefixes that keep the two sides apart.

    One side may lose any prefix. Unless `strictly` both may, as `bert.` against `roberta.`; but where that leaves only
    numbers, they must all agree.
    """
    best: tuple[dict[str, str], dict[str, str]] = ({name: name for name in first}, {name: name for name in second})
    most = len(best[0].keys() & best[1].keys())
    if most == min(len(first), len(second)):
        return best
    for one, other in product(_shortenings(first), _shortenings(second)):
        proves_little = (one.only_numbers or other.only_numbers) and one.names.keys() != other.names.keys()
        if one.lost_meaning and other.lost_meaning and (strictly or proves_little):
            continue
        if (shared := len(one.names.keys() & other.names.keys())) > most:
            best, most = (one.names, other.names), shared
    return best


def _shortenings(names: Collection[str]) -> Iterator[_Shortening]:
    """The names without wrappers, and then without each further step that most of them start with."""
    short = {without_wrappers(name): name for name in names}
    if len(short) < len(names):
        yield _Shortening({name: name for name in names})
        return
    yield _Shortening(short)
    inside, lost_meaning = set(short), False
    for _ in range(_MOST_PREFIX_STEPS):
        starts = Counter(name.partition(".")[0] for name in inside if "." in name)
        start, count = starts.most_common(1)[0] if starts else ("", 0)
        if 2 * count <= len(names) or start.isdigit():
            return
        rests = {name: name[len(start) + 1 :] for name in inside if name.startswith(f"{start}.")}
        inside = set(rests.values())
        if start not in _HOLDERS and not any("." in rest for rest in inside):  # `fc.` is a layer
            return
        # An `encoder.` beside a `decoder.` is no wrapper: it tells twins apart.
        if any(name in inside or name.partition(".")[2] in inside for name in short.keys() - rests.keys()):
            return
        short = {rests.get(name, name): full for name, full in short.items()}
        lost_meaning |= start not in _HOLDERS
        yield _Shortening(short, lost_meaning, all(_owner(rest).isdigit() for rest in inside))


def renumbered(first: Collection[str], second: Collection[str]) -> set[str]:
    """Names that may be equal by chance: among those that differ only in digits, each side has some of its own.

    `6.weight` of layers 0, 2, 4, 6 is not `6.weight` of layers 0, 3, 6, 9.
    """
    one, other = ({_owner(name) for name in side} for side in (first, second))
    families = {without_numbers(owner) for owner in one - other} & {without_numbers(owner) for owner in other - one}
    owners = {owner for owner in one & other if without_numbers(owner) in families}
    return {name for name in first if _owner(name) in owners}


def _owner(name: str) -> str:
    return name.rpartition(".")[0] or name
