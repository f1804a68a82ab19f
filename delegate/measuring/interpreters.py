"""Reads a model, and runs it or one of its signatures through the installed stock interpreter.

It also says what is wrong with a file that cannot be used.
"""

import importlib
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from delegate.errors import BackendUnavailableError, InputError
from delegate.graph import Array, Shape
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

Detail = dict[str, Any]  # from get_input_details()
PACKAGES = ("ai_edge_litert", "tflite_runtime")


def read_model(model: Model) -> bytes:
    """Reads a model's bytes. Raises InputError, which says what the file is if it is no model."""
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


class SignatureView:
    """One signature of a model, with the methods by which an interpreter runs its main graph.

    Its tensors have the signature's names. The stock runner resizes, allocates and runs in one
    call, so this uses what that call does.
    """

    def __init__(self, interpreter: Any, key: str) -> None:
        if key not in (keys := list(interpreter.get_signature_list())):
            raise InputError(f"the model has no signature {key!r}; it has {keys or 'none'}")
        self._interpreter, self._runner = interpreter, interpreter.get_signature_runner(key)
        self._native = self._runner._interpreter_wrapper
        self.subgraph: int = self._runner._subgraph_index

    def get_input_details(self) -> list[Detail]:
        return _named(self._runner.get_input_details())

    def get_output_details(self) -> list[Detail]:
        return _named(self._runner.get_output_details())

    def get_tensor_details(self) -> list[Detail]:
        """The details of the signature's tensors. tflite-runtime lists only the main graph's."""
        has_argument = hasattr(self._interpreter, "num_subgraphs")
        return self._interpreter.get_tensor_details(*[self.subgraph] * has_argument)

    def resize_tensor_input(self, index: int, shape: Shape) -> None:
        self._native.ResizeInputTensor(index, np.array(shape, np.int32), False, self.subgraph)

    def allocate_tensors(self) -> None:
        self._native.AllocateTensors(self.subgraph)

    def reset_all_variables(self) -> None:
        self._interpreter.reset_all_variables()

    def set_tensor(self, index: int, value: Array) -> None:
        self._native.SetTensor(index, value, self.subgraph)

    def invoke(self) -> None:
        self._native.Invoke(self.subgraph)

    def get_tensor(self, index: int) -> Array:
        return self._native.GetTensor(index, self.subgraph)


def view_of(interpreter: Any, signature: str | None) -> Any:
    """The view that runs a signature, or the interpreter itself if there is no signature."""
    return SignatureView(interpreter, signature) if signature else interpreter


def _named(details: dict[str, Detail]) -> list[Detail]:
    return [{**each, "name": name, "alias": each["name"]} for name, each in details.items()]


def stock_module() -> Any:
    package = next(filter(importlib.util.find_spec, PACKAGES), None)
    if package is None:
        raise BackendUnavailableError("no interpreter is installed: pip install ai-edge-litert")
    return importlib.import_module(f"{package}.interpreter")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if cause := explanation(error):
            raise InputError(cause) from error
        raise


def parse(
    content: bytes, threads: int = 1, delegates: Sequence[Any] = (), xnnpack: bool = True
) -> Any:
    """Makes an interpreter whose tensors are not allocated yet."""
    module = stock_module()
    resolvers = module.OpResolverType
    resolver = resolvers.AUTO if xnnpack else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with _explained():
        return module.Interpreter(
            model_content=content,
            experimental_delegates=list(delegates),
            experimental_op_resolver_type=resolver,
            num_threads=threads,
        )


def load(
    content: bytes,
    threads: int = 1,
    delegates: Sequence[Any] = (),
    xnnpack: bool = True,
    shapes: Sequence[Shape] = (),
    signature: str | None = None,
) -> Any:
    interpreter = view_of(parse(content, threads, delegates, xnnpack), signature)
    allocate(interpreter, shapes)
    return interpreter


def allocate(interpreter: Any, shapes: Sequence[Shape]) -> None:
    with _explained():
        for detail, shape in zip(interpreter.get_input_details(), shapes, strict=False):
            if shape != tuple(detail["shape"]):
                interpreter.resize_tensor_input(detail["index"], shape)
        interpreter.allocate_tensors()


def seeded_inputs(details: Sequence[dict[str, Any]], seed: int = 0) -> list[Array]:
    random, inputs = np.random.default_rng(seed), []
    for detail in details:
        dtype, unit = np.dtype(detail["dtype"]), random.random(tuple(detail["shape"]))
        if dtype.kind in "iu" and dtype.itemsize < 4:
            unit = np.iinfo(dtype).min + unit * 256**dtype.itemsize
        elif dtype.kind != "f":
            unit = np.floor(unit * 2)  # a flag, or an index that any table has
        inputs.append(np.asarray(unit).astype(dtype))
    return inputs


def infer(interpreter: Any, inputs: Sequence[Array]) -> list[Array]:
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    with _explained():
        interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
