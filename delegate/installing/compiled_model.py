"""The guard of a CompiledModel, which stands in for its native object."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from delegate.installing.attendant import FAILURES, Attendant, Voice
from delegate.installing.recipe import AddedDelegate, ModelBytes, ModelContent, ModelFile, Native
from delegate.installing.verdicts import SpeedVerdicts
from delegate.process import interrupts
from delegate.tflite import accelerator, capi

REFERENCE_KERNELS = 1  # a CpuKernelMode
RESIZES = ("ResizeInputTensor", "ResizeInputTensorNonStrict")


class Request:
    """A program's call to make a CompiledModel's native object, so as to make others like it."""

    def __init__(
        self, create: Callable[..., Native], arguments: tuple[Any, ...], settings: dict[str, Any]
    ) -> None:
        self._create, self._settings = create, settings
        self.reason_to_stay_out = None
        if len(arguments) != 2 or "hardware_accel" not in settings:
            self.reason_to_stay_out = "this LiteRT makes its models in a way that we do not know"
        elif settings["hardware_accel"] & accelerator.NPU:
            self.reason_to_stay_out = "the program asks for an NPU"
        elif settings.get("cpu_kernel_mode") == REFERENCE_KERNELS:
            self.reason_to_stay_out = "the program asks for the reference kernels"
        else:
            self._environment, self._given = arguments
            is_path = isinstance(self._given, str)
            self._model: ModelBytes = (ModelFile if is_path else ModelContent)(self._given)

    def identity(self) -> str:
        version = sys.modules["ai_edge_litert"].__version__
        return repr((self._model.digest, version, self._settings))

    def make_first(self, gpu: AddedDelegate) -> Native:
        native = self._delegated(gpu, lambda *x, **y: self._create(*x, self._given, **y))
        if isinstance(self._model, ModelFile):
            self._model.check_path()
        return native

    def make(self, gpu: AddedDelegate | None = None) -> Native:
        """Makes another from the same bytes, whatever has become of their file."""
        create = sys.modules["ai_edge_litert.compiled_model"]._cm.CreateCompiledModelFromBuffer

        def from_bytes(environment: Any, **settings: Any) -> Native:
            stock = getattr(create, "__wrapped__", create)
            return stock(environment, self._model.read(), **settings)

        if gpu:
            return self._delegated(gpu, from_bytes)
        return from_bytes(self._environment, **self._settings)

    def _delegated(self, gpu: AddedDelegate, create: Callable[..., Native]) -> Native:
        settings = {**self._settings, "hardware_accel": accelerator.HARDWARE}
        return accelerator.compiled_with(gpu.address, lambda x: create(x.capsule, **settings))


class CompiledModelGuard(Attendant):
    """Passes a program's calls to our model, or to a stock one if we fail or lose.

    The program holds the buffers, which suit either.
    """

    def __init__(
        self, request: Request, gpu: AddedDelegate, verdicts: SpeedVerdicts | None, voice: Voice
    ) -> None:
        self._request, self._native = request, request.make_first(gpu)
        self._resizes: dict[tuple[Any, ...], tuple[str, tuple[Any, ...]]] = {}  # by input
        super().__init__(gpu, verdicts, voice)
        self._note_preparation()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(self._native, name):
            raise AttributeError(name)
        return partial(self._call, name)

    def RunByIndex(self, *arguments: Any) -> None:
        self._run("RunByIndex", arguments)

    def RunByName(self, *arguments: Any) -> None:
        self._run("RunByName", arguments)

    def _run(self, name: str, arguments: tuple[Any, ...]) -> None:
        if self._verdicts:
            self._measure(self._verdicts, name, *arguments[:2])
        self._call(name, *arguments)
        if not self._has_run:
            self._note_answer()

    def _call(self, name: str, *arguments: Any) -> Any:
        """Any call may allocate the tensors, and so compile."""
        capi.last_failure.cause = None
        try:
            result = getattr(self._native, name)(*arguments)
        except FAILURES as error:
            interrupts.reraise(error)
            if not (cause := capi.last_failure.cause):
                raise
            if not self._may_fall_back:
                raise RuntimeError(f"delegate: {cause}") from error
            stock = self._resized(self._request.make())
            result = getattr(stock, name)(*arguments)  # if this fails too, we stay
            self._native = stock
            self._drop_delegate()
            self._warn(cause)
        if name in RESIZES:
            self._resizes[arguments[:2]] = name, arguments
        return result

    def _resized(self, native: Native) -> Native:
        for name, arguments in self._resizes.values():
            getattr(native, name)(*arguments)
        return native

    def _measure(self, verdicts: SpeedVerdicts, name: str, signature: Any, inputs: Any) -> None:
        """Times copies with outputs of their own, as an output's buffer may be an input's too."""

        def call_of(gpu: AddedDelegate | None = None) -> Callable[[], object]:
            native = self._resized(self._request.make(gpu))
            if name == "RunByIndex":
                outputs = native.CreateOutputBuffers(signature)
            else:
                names = native.GetSignatureList()[signature]["outputs"]
                outputs = {x: native.CreateOutputBufferByName(signature, x) for x in names}
            return partial(getattr(native, name), signature, inputs, outputs)

        with interrupts.suppress(*FAILURES, KeyError):  # the real call shows whose failure it is
            if (verdict := verdicts.judge(self.gpu, call_of, call_of)).is_loss:
                self._native = self._resized(self._request.make())
                self._drop_delegate(str(verdict))
        self._verdicts = None
