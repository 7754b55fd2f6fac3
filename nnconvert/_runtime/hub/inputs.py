"""The inputs that a transformers model may take, from its main input's name, its signature and its configs."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from nnconvert._model.dtype import FLOAT32, INT64
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH
from nnconvert._runtime.call import Call
from nnconvert._runtime.hub.library_model import Interface, SideFiles
from nnconvert._runtime.hub.ports import EXAMPLE_LENGTH, SEQUENCE, Vocabulary, image_port, mask_port, token_port

_USUAL_INPUTS = ("input_ids", "pixel_values", "pixel_values_videos", "input_values", "input_features")
_USUAL_SIDES = (224, 640)  # detectors need more places than they have queries
_SECOND_OF_AUDIO, _EXAMPLE_FRAMES = 16_000, 100
_FEATURE_COUNTS = ("feature_size", "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
_USUAL_VOCABULARY = 100

Candidate = tuple[list[Port], tuple[str, ...]]  # and the axes whose size is a guess


def candidates(call: Call, files: SideFiles) -> Iterator[Interface]:
    """The likeliest first: the main input alone, then with one of another kind, as CLIP needs text and a picture."""
    parameters = call.parameters()
    stated = call.module.main_input_name
    names = sorted((name for name in _USUAL_INPUTS if name in parameters), key=lambda name: name != stated)
    kinds = [list(_ports_for(name, call, files)) for name in names]
    for ports, guessed in (candidate for kind in kinds[:1] for candidate in kind):
        yield Interface(call, ports, guessed)
    for other in kinds[1:]:
        for (ports, guessed), (others, also_guessed) in product(kinds[0], other):
            yield Interface(call, [*ports, *map(_with_own_axes, others)], guessed + also_guessed)


def unfed_inputs(interface: Interface) -> list[str]:
    """The other kinds of input that a model which is given text would take."""
    given = [port.name for port in interface.ports]
    if given[:1] != ["input_ids"] or "encoder_hidden_states" in given:
        return []
    return [name for name in _USUAL_INPUTS if name in interface.call.parameters() and name not in given]


def vocabulary(config: Any) -> Vocabulary:
    """Of several vocabularies, as in translation, the ids that all have."""
    sizes = [
        size
        for part in _parts(config)
        for key, size in vars(part).items()
        if key.endswith("vocab_size") and "type" not in key and isinstance(size, int) and size > 3
    ]
    size = min(sizes, default=_USUAL_VOCABULARY)
    padding, end = (setting(config, key) for key in ("pad_token_id", "eos_token_id"))
    return Vocabulary(size, *(n if isinstance(n, int) and 0 <= n < size else None for n in (padding, end)))


def setting(config: Any, key: str) -> Any:
    """From the config, or else from the first of its parts that has it."""
    return next((value for part in _parts(config) if (value := getattr(part, key, None)) is not None), None)


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from _parts(part)


def _with_own_axes(port: Port) -> Port:
    """Texts and pictures need not come in pairs."""
    kind = "text" if port.dtype == INT64 else "image" if port.name.startswith("pixel") else "audio"
    return port._replace(axes=tuple(f"{kind}_{axis}" if axis == BATCH else axis for axis in port.axes))


def _ports_for(name: str, call: Call, files: SideFiles) -> Iterator[Candidate]:
    config = call.module.config
    if name == "input_ids":
        yield _text(call, files.tokenizer), (SEQUENCE,)
    elif name.startswith("pixel_values"):
        yield from _pictures(name, config, files.preprocessor)
    else:
        yield from _sounds(name, config, files.preprocessor)


def _text(call: Call, tokenizer: dict[str, Any]) -> list[Port]:
    config, parameters = call.module.config, call.parameters()
    has_choices = type(call.module).__name__.endswith("ForMultipleChoice")
    shape = (1, 2, EXAMPLE_LENGTH) if has_choices else (1, EXAMPLE_LENGTH)
    axes = (BATCH, "choices", SEQUENCE) if has_choices else (BATCH, SEQUENCE)
    ports = [token_port("input_ids", shape, axes, vocabulary(config))]
    if "attention_mask" in parameters:
        ports.append(mask_port("attention_mask", shape, axes))
    if "token_type_ids" in parameters and "token_type_ids" in _tokenizer_outputs(config, tokenizer):
        has_second_type = setting(config, "type_vocab_size") != 1
        ports.append(Port("token_type_ids", INT64, shape, axes, (0, int(has_second_type))))
    return ports


def _tokenizer_outputs(config: Any, tokenizer: dict[str, Any]) -> list[str]:
    """No tokenizer is built: its class is only looked up, among the library's own."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    if isinstance(listed := tokenizer.get("model_input_names"), list):
        return listed
    usual = TOKENIZER_MAPPING_NAMES.get(config.model_type)
    for name in (tokenizer.get("tokenizer_class"), setting(config, "tokenizer_class"), usual):
        kind = tokenizer_class_from_name(name) if isinstance(name, str) and name.isidentifier() else None
        # Where a class needs a package that is missing, its stand-in raises when it is asked.
        if isinstance(kind, type) and (owners := [base for base in kind.__mro__ if "model_input_names" in vars(base)]):
            return list(vars(owners[0])["model_input_names"])
    return []


def _pictures(name: str, config: Any, preprocessor: dict[str, Any]) -> Iterator[Candidate]:
    channels, frames = setting(config, "num_channels") or 3, setting(config, "num_frames")
    crop = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    resized = None if "max_size" in preprocessor else preprocessor.get("size")
    stated = [size for given in (crop, resized, setting(config, "image_size")) if (size := _height_and_width(given))]
    for size in dict.fromkeys([*stated, *((side, side) for side in _USUAL_SIDES)]):
        for leading in [(frames,), ()] if isinstance(frames, int) else [()]:
            yield [image_port(channels, size, leading, name)], () if size in stated else ("height", "width")


def _height_and_width(size: object) -> tuple[int, int] | None:
    match size:
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case {"longest_edge": int()}:  # a range, for pictures that keep their proportions
            return None
        case int(side) | {"shortest_edge": int(side)}:
            return side, side
    return None


def _sounds(name: str, config: Any, preprocessor: dict[str, Any]) -> Iterator[Candidate]:
    """A waveform, or a spectrogram with its frames first or last."""
    if name == "input_values":
        yield [Port(name, FLOAT32, (1, _SECOND_OF_AUDIO), (BATCH, "samples"))], ("samples",)
        if channels := setting(config, "audio_channels"):
            yield [Port(name, FLOAT32, (1, channels, _SECOND_OF_AUDIO), (BATCH, channels, "samples"))], ("samples",)
    counts = [count for key in _FEATURE_COUNTS for count in (setting(config, key), preprocessor.get(key))]
    positions = setting(config, "max_source_positions")
    stated = [preprocessor.get("nb_max_frames"), setting(config, "max_length")]
    lengths = [*stated, _EXAMPLE_FRAMES, positions and 2 * positions]  # Whisper halves its frames
    for frames, count in product(_sizes_in(lengths), _sizes_in(counts)):
        guessed = ("frames",) if frames == _EXAMPLE_FRAMES else ()
        yield [Port(name, FLOAT32, (1, count, frames), (BATCH, count, "frames"))], guessed
        yield [Port(name, FLOAT32, (1, frames, count), (BATCH, "frames", count))], guessed


def _sizes_in(values: list[Any]) -> list[int]:
    return list(dict.fromkeys(value for value in values if isinstance(value, int) and value > 1))
