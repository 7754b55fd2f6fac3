"""Tells a file that is no model what it is, and its user what to do."""

import codecs
import re
from collections.abc import Iterable

from nnconvert._errors import UnreadableError, blaming
from nnconvert._formats import torch7
from nnconvert._model.source import Source

_DOWNLOAD = "Download the model again, from its direct link."
_NAME_THE_MODEL = "Name the file with the weights."
_UNPACK = "Unpack it, then name the model file."
_TENSORFLOW = "nnconvert does not read TensorFlow's own files. Save it as .keras or .h5, or convert it with tf2onnx."
_TENSORFLOW_TABLE_END = bytes.fromhex("57fb808b247547db")
_SAFETENSORS = "Save its weights as safetensors or npz first."
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
_LENGTH = rb"[\x80-\xff]{0,4}[\0-\x7f]"  # of a protobuf field
_HTML_TAGS = rb"!doctype|!--|html|head|body|meta|link|script|style|title|center|h1|div|p>|pre>|a href"
_TENSORFLOW_NODES = rb"\x0bPlaceholder|\x05Const|\x04NoOp|\x0bVarHandleOp|\nVariableV2"
_SEARCHED_BYTES = 1 << 14

# The first pattern that fits the start of the file decides.
_FAILED_DOWNLOADS = (
    (_TEXT_START + rb"version https://(git-lfs|hawser)", "a Git LFS pointer, not the model", "Run `git lfs pull`."),
    (rb"(\.\./)*\.git/annex/|/annex/objects/", "a git-annex pointer, not the model", "Run `git annex get`."),
    (rb"(\.\./)+blobs/[0-9a-f]+$", "a link that was copied as text, not the model", "Copy the file that it names."),
    (_TEXT_START + rb"(<\?xml[^>]*>\s*)?<Error", "a server's XML error message, not the model", _DOWNLOAD),
    (_TEXT_START + rb"(<\?xml[^>]*>\s*)?(?i:<(%b))" % _HTML_TAGS, "an HTML web page", _DOWNLOAD),
    (_TEXT_START + rb'\{.{0,200}"(?i:errors?|message|detail|code|status)"', "a server's JSON error message", _DOWNLOAD),
    (rb"HTTP/\d", "a server's reply with its HTTP headers", _DOWNLOAD),
)
_OTHER_FILES = (
    (_TEXT_START + rb"(\{\s*[\"}]|\[\s*[\"{\[])", "JSON text (a config?), with no weights", _NAME_THE_MODEL),
    (rb"....TFL3", "a TensorFlow Lite (TFLite) model", _TENSORFLOW),
    (rb"\x08\x01\x12%b\n%b[\n\x12\x22]" % (_LENGTH, _LENGTH), "a TensorFlow SavedModel", _TENSORFLOW),
    (rb"\n%b\n.{1,200}?\x12(%b)" % (_LENGTH, _TENSORFLOW_NODES), "a TensorFlow graph", _TENSORFLOW),
    (rb"\n.{1,60}_tf_keras_", "the metadata of a Keras model", _TENSORFLOW),
    (rb"[\x81-\x8f][\xa1-\xbf].{0,400}\xa8?b?float(16|32|64)[\xc4-\xc6]", "Flax weights in msgpack", _SAFETENSORS),
    (rb"\x12\x01\0{14}", "an MXNet parameter file", _SAFETENSORS),
    (rb'model_checkpoint_path: "', "part of a TensorFlow checkpoint", _TENSORFLOW),
    (rb"....ORTM", "an onnxruntime .ort file", "Use the .onnx file that it was made from."),
    (rb"....ET\d\d", "an ExecuTorch program", "Use the checkpoint that it was made from."),
    (rb"lmgg|fmgg|tjgg", "a GGML file, the format before GGUF", "Convert it to GGUF with llama.cpp."),
    (rb"MATLAB \d", "a MATLAB file", "Save its arrays as npz."),
    (rb"\x89PNG\r?\n", "a PNG image, not a model", _NAME_THE_MODEL),
    (rb"\xff\xd8\xff", "a JPEG image, not a model", _NAME_THE_MODEL),
    (rb"GIF8[79]a|BM....\0{4}|RIFF....WEBP|II\*\0|MM\0\*", "an image, not a model", _NAME_THE_MODEL),
    (rb"%PDF-", "a PDF document, not a model", _NAME_THE_MODEL),
    (rb"\x7fELF|MZ\x90\0", "a program, not a model", _NAME_THE_MODEL),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\0\x05\x16\x07", "a macOS AppleDouble side file, not the model", "Name the file without the leading `._`."),
    (rb"\xef\xbf\xbd|\xc2\x80[\x02-\x05]", "a binary file that was damaged by being saved as text", _DOWNLOAD),
)
_FOLDER_SIGNATURES = (
    (r"saved_model\.pb(txt)?", "a TensorFlow SavedModel", _TENSORFLOW),
    (r".*\.data-\d+-of-\d+", "a TensorFlow checkpoint", _TENSORFLOW),
    (r".*\.tflite", "a TensorFlow Lite model", _TENSORFLOW),
    (r"flax_model\.msgpack", "Flax weights", _SAFETENSORS),
    (r".*\.(crdownload|part|incomplete)", "no model file, only an incomplete download", "Let it finish."),
)


def refuse_foreign_file(source: Source) -> None:
    """Raises if the file is recognisably something else."""
    if source.size == 0:
        raise UnreadableError("the file is empty (0 bytes): its download or save never began. Get it again.")
    start = source.start(_SEARCHED_BYTES)
    if not start[:32].strip(b"\0"):
        raise UnreadableError(
            f"it starts with nothing but zero bytes: space was reserved and never written. {_DOWNLOAD}"
        )
    is_utf16 = start.startswith(codecs.BOM_UTF16_LE)  # as PowerShell's > saves anything
    if is_utf16:
        start = start.decode("utf-16", "replace").encode()
    _refuse_by_start(start, _FAILED_DOWNLOADS + _OTHER_FILES)
    is_table = source.size >= 8 and source.read(source.size - 8, 8) == _TENSORFLOW_TABLE_END
    if is_table or re.search(r"\.data-\d+-of-\d+$", source.name):  # the data part has no mark but its name
        raise UnreadableError(f"this is part of a TensorFlow checkpoint. {_TENSORFLOW}")
    if _is_text(start) and not torch7.is_text(source):
        line = start.decode(errors="replace").strip().partition("\n")[0].strip()[:60]
        raise UnreadableError(f"this is a text file, not a model: it starts {line!r}. {_NAME_THE_MODEL}")
    if is_utf16:
        raise UnreadableError(f"this is a binary file that was damaged by being saved as UTF-16 text. {_DOWNLOAD}")


def refuse_failed_download(source: Source) -> None:
    """Raises if a side file of raw values is an error page or a pointer, whose bytes would pass for weights."""
    if _is_text(source.head):
        with blaming(source.shown_as):
            _refuse_by_start(source.head, _FAILED_DOWNLOADS)


def _is_text(start: bytes) -> bool:
    return not re.search(rb"[\0-\x08\x0e-\x1a]", start)


def _refuse_by_start(start: bytes, signatures: Iterable[tuple[bytes, str, str]]) -> None:
    for pattern, what, advice in signatures:
        if re.match(pattern, start, re.DOTALL):
            raise UnreadableError(f"this is {what}. {advice}")


def refuse_foreign_folder(names: list[str]) -> None:
    for pattern, what, advice in _FOLDER_SIGNATURES:
        if any(re.fullmatch(pattern, name, re.IGNORECASE) for name in names):
            raise UnreadableError(f"it holds {what}. {advice}")
