"""onnxruntime's exceptions as ours: the reason without the C++ around it, and what it is about."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from nnconvert._errors import UnsupportedError

# The status code, source path and C++ signature that onnxruntime puts before and inside its messages.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(?:cc|h):\d+ (?:[\w:<>&* ]+\(.*?\)(?: const)?(?: \[with .*?\])? )?"
)
# As in "CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version ; GPU=0 ; hostname=..".
_CUDA_REASON = re.compile(r"\b(CU[A-Z]+(?:_FE)? (?:failure|error) .*?)(?: ; GPU=|$)")
_SHAPE_WORDS = re.compile(
    r"shape|dimension|\bdims?\b|broadcast|\brank\b|\baxis\b|channels|(?:input|output|batch|same|hidden)[ _]size", re.I
)
_NO_SHAPE_FAULT = re.compile(r"allocate|bad_alloc|out of data bounds|implementation|Type Error|\bcu(?:da|dnn)", re.I)


class OrtError(UnsupportedError):
    """onnxruntime could not load or run a model."""

    reason: str
    is_about_shapes: bool


@contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's exceptions have no base of their own
        raise _ours(action, " ".join(str(error).split())) from error


def _ours(action: str, text: str) -> OrtError:
    cuda = _CUDA_REASON.search(text)
    reason = (cuda[1] if cuda else _NOISE.sub("", text)).strip()
    status = reason.rpartition("Status Message:")[2]  # what comes before names the node, which may be a Reshape
    error = OrtError(f"onnxruntime cannot {action} the model{' on the GPU' if cuda else ''}: {reason[:400]}")
    error.reason = reason[:400]
    error.is_about_shapes = not cuda and bool(_SHAPE_WORDS.search(status)) and not _NO_SHAPE_FAULT.search(status)
    return error
