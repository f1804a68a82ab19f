"""Reads a model, and says what is wrong with one that cannot be used."""

import os
import re
from pathlib import Path

from delegate.errors import InputError
from delegate.process import interrupts

Model = bytes | str | os.PathLike[str]

LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model; run git lfs pull",
    b"PK\x03\x04": "a zip archive; unpack it, and use the .tflite file inside",
    b"\x1f\x8b": "a gzip archive; unpack it, and use the .tflite file inside",
    b"\x89HDF": "a Keras model; convert it to TFLite first",
    b"<": "a web page, not the model; download the raw file",
}
# What the interpreter says, and what that means.
EXPLANATIONS = {
    "edgetpu-custom-op": "the model is compiled for an Edge TPU; use the one it was compiled from",
    r"Select TensorFlow op|custom op: Flex": (
        "the model has Flex (Select TensorFlow) ops, which need all of TensorFlow; "
        "convert it with builtin ops only"
    ),
    r"not a valid Flatbuffer|outside of the FlatBuffer|invalid buffer": (
        "the model is truncated or damaged; copy or download it again"
    ),
}


def read_model(model: Model) -> bytes:
    name = "the model" if isinstance(model, bytes) else os.fspath(model)
    try:
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
    except OSError as error:
        interrupts.reraise(error)
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    if content[4:8] == b"TFL3":
        return content
    start = content[:64].removeprefix(b"\xef\xbb\xbf").lstrip()
    known = (what for prefix, what in LOOKALIKES.items() if start.startswith(prefix))
    unknown = "not a TFLite model" if len(content) >= 8 else "truncated, or not a TFLite model"
    raise InputError(f"{name} is {next(known, unknown) if content else 'empty'}")


def explanation(error: Exception) -> str | None:
    """The cause of an interpreter's error, if the file is to blame."""
    return next((why for text, why in EXPLANATIONS.items() if re.search(text, str(error))), None)
