"""What names prove. Their digits carry order; their words do not."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import product

Tokens = tuple[str | int, ...]

_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_MOST_PREFIX_STEPS = 5
_NUMBER = re.compile(r"[0-9]+")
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
_GENERIC = frozenset(
    {"model", "net", "layer", "layers", "block", "blocks", "dense", "linear", "lin", "fc", "proj", "conv"}
    | {"convolution", "norm", "layernorm", "normalization", "bn", "ln"}
)


def tokens(name: str) -> Tokens:
    """'layer1.0.selfAttn' as ('layer', 1, 0, 'self', 'attn')."""
    found = _TOKEN.findall(_WORD_START.sub(".", name).lower())
    return tuple(_ORDINALS.get(word, word) if word else int(digits) for word, digits in found)


def natural_order(name: Tokens) -> list[tuple[str, int]]:
    return [("", token) if isinstance(token, int) else (token, 0) for token in name]


def in_model_order(names: list[str]) -> list[str]:
    """The file's order, unless its writer sorted the names, which puts 10 before 2."""
    return sorted(names, key=lambda name: natural_order(tokens(name))) if names == sorted(names) else names


def telling_words(name: Tokens) -> set[str]:
    return {_SYNONYMS.get(token, token) for token in name if isinstance(token, str)} - _GENERIC


def numbered_block(name: str) -> str | None:
    """'h.3' for 'h.3.attn.c_proj.weight'."""
    number = _NUMBER.search(name)
    return name[: number.end()] if number else None


def without_wrappers(name: str) -> str:
    *path, leaf = name.split(".")
    return ".".join([*(step for step in path if step not in _WRAPPERS), leaf])


def comparable_names(first: Collection[str], second: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """For each side, its names by what is left of them without the prefixes that keep the two sides apart."""
    choices = product(_shortenings(first), _shortenings(second))
    return max(choices, key=lambda sides: len(sides[0].keys() & sides[1].keys()))


def _shortenings(names: Collection[str]) -> Iterator[dict[str, str]]:
    """The names as they are, without wrappers, and then without each further step that most of them start with."""
    yield {name: name for name in names}
    short = {without_wrappers(name): name for name in names}
    if len(short) < len(names):
        return
    yield short
    inside = set(short)
    for _ in range(_MOST_PREFIX_STEPS):
        split = {name: name.split(".", 1) for name in inside if name.count(".") > 1}
        starts = Counter(start for start, _ in split.values() if not start.isdigit()).most_common(1)
        if not starts or starts[0][1] * 2 <= len(names):
            return
        rests = {name: rest for name, (start, rest) in split.items() if start == starts[0][0]}
        inside = set(rests.values())
        # An `encoder.` beside a `decoder.` is no wrapper: it tells twins apart.
        if any(name in inside or name.partition(".")[2] in inside for name in short.keys() - rests.keys()):
            return
        short = {rests.get(name, name): full for name, full in short.items()}
        yield short


def renumbered(first: Iterable[str], second: Iterable[str]) -> set[str]:
    """Names that may be equal by chance: among those that differ only in digits, each side has some of its own.

    `6.weight` of layers 0, 2, 4, 6 is not `6.weight` of layers 0, 3, 6, 9.
    """
    families: defaultdict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    names = set()
    for side, side_names in enumerate((first, second)):
        for name in side_names:
            names.add(name)
            families[_NUMBER.sub("#", _owner(name))][side].add(_owner(name))
    owners = {owner for one, other in families.values() if one - other and other - one for owner in one & other}
    return {name for name in names if _owner(name) in owners}


def _owner(name: str) -> str:
    return name.rpartition(".")[0] or name
