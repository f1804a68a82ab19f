"""The guard of an interpreter that a program makes through TFLite's C API, by ctypes.

The program holds the addresses of its interpreter, its signature runners and their tensors. If a
stock interpreter has to take over, each later call gets that one's address in their place.
"""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_void_p
from functools import partial
from typing import Any

from delegate.installing import hook
from delegate.installing.attendant import FAILURES, Attendant, Voice
from delegate.installing.recipe import AddedDelegate
from delegate.installing.verdicts import SpeedVerdicts
from delegate.process import interrupts
from delegate.process.memory import immortal
from delegate.tflite import capi
from delegate.tflite.c_library import CLibrary, Runner

# A program may delete its interpreter while Python exits.
_guards: dict[int, "CApiGuard"] = immortal({})  # by interpreter, and by signature runner
_moved: dict[int, int] = immortal({})  # what the program holds, and the stock one in its place
_options_with_delegates: set[int] = immortal(set())

Call = Callable[..., Any]  # a function, with the program's own types for it


class Handles:
    """A new interpreter, with the model and the options that it was made from."""

    def __init__(self, library: CLibrary, interpreter: int, model: int, options: int) -> None:
        self.runner = Runner(library, "Interpreter", interpreter)
        self._model, self._options, self.reason_to_stay_out = model, options, None
        if options in _options_with_delegates:
            self.reason_to_stay_out = "the program has given it a delegate of its own"
        elif any(map(_is_unwrapped, vars(library.loaded).items())):
            self.reason_to_stay_out = "the program began to use its library before install()"
        elif not hasattr(library, "InterpreterModifyGraphWithDelegate"):
            self.reason_to_stay_out = "its library lacks TfLiteInterpreterModifyGraphWithDelegate"

    def another(self) -> Runner:
        """Makes a stock interpreter. The program may delete the model as soon as it has its own."""
        if not (address := self.runner.library.InterpreterCreate(self._model, self._options)):
            raise RuntimeError("no second interpreter could be made")
        return self.runner._replace(address=address)


class CApiGuard(Attendant):
    def __init__(
        self, handles: Handles, gpu: AddedDelegate, verdicts: SpeedVerdicts | None, voice: Voice
    ) -> None:
        # One stands by, and two more are timed. None has any memory for tensors until it is used.
        self._spares = [handles.another() for _ in range(3 if verdicts else 1)]
        self._runners = {handles.runner.address: (handles.runner, b"")}  # each with its signature
        self._allocated: set[int] = set()
        self._moved: list[int] = []
        super().__init__(gpu, verdicts, voice)
        _guards[handles.runner.address], capi.last_failure.cause = self, None
        status = handles.runner.call("ModifyGraphWithDelegate", gpu.address)
        if status != capi.OK or capi.last_failure.cause:  # a node's init has no status to fail with
            self._fall_back(capi.last_failure.cause or "the interpreter refused the delegate")
        self._note_preparation()

    def add_runner(self, address: int, signature: bytes) -> None:
        interpreter, _ = next(iter(self._runners.values()))
        runner = interpreter._replace(kind="SignatureRunner", address=address)
        self._runners[address], _guards[address] = (runner, signature), self

    def forget_runner(self, address: int) -> None:
        del self._runners[address], _guards[address]
        self._allocated.discard(address)

    def allocate(self, address: int, function: Call) -> int:
        self._allocated.discard(address)
        if (status := self._guarded(address, function)) == capi.OK:
            self._allocated.add(address)
            self._note_preparation()
        return status

    def invoke(self, address: int, function: Call) -> int:
        if self._verdicts and address in self._allocated:
            self._measure(self._verdicts, address)
        if (status := self._guarded(address, function)) == capi.OK and not self._has_run:
            self._note_answer()
        return status

    def note_resize(self, address: int) -> None:
        self._allocated.discard(address)

    def delete(self) -> None:
        interpreter, _ = next(iter(self._runners.values()))
        for address in (*self._runners, *self._moved):
            _guards.pop(address, None), _moved.pop(address, None)
        for each in (interpreter, *self._spares):
            each.call("Delete")

    def _guarded(self, address: int, function: Call) -> int:
        capi.last_failure.cause = None
        status: int = function(_moved.get(address, address))
        if status != capi.OK and (cause := capi.last_failure.cause) and self._may_fall_back:
            with interrupts.suppress(*FAILURES):  # if it fails too, we stay
                self._fall_back(cause, partial(self._try_on, address, function))
                return capi.OK
        return status

    def _try_on(self, address: int, function: Call, twins: dict[int, Runner]) -> None:
        if address not in self._allocated:
            twins[address].take_shapes(self._runners[address][0])
        if function(twins[address].address) != capi.OK:
            raise RuntimeError("the stock interpreter fails too")

    def _fall_back(
        self, cause: str, check: Callable[[dict[int, Runner]], None] | None = None
    ) -> None:
        twins = self._twins(self._spares[0])
        if check:
            check(twins)
        self._move_to(twins)
        self._warn(cause)

    def _twins(self, spare: Runner) -> dict[int, Runner]:
        """A spare interpreter's runner for each of the program's, with the same inputs."""
        twins = {}
        for address, (runner, signature) in self._runners.items():
            twins[address] = twin = _runner_of(spare, runner.kind, signature)
            if address in self._allocated:
                twin.take_shapes(runner)
                twin.take_inputs(runner)
        return twins

    def _move_to(self, twins: dict[int, Runner], line: str | None = None) -> None:
        moves = {address: twin.address for address, twin in twins.items()}
        for address, (runner, _) in self._runners.items():
            for side in ("Input", "Output"):
                theirs = twins[address].tensors(side)
                moves |= {old: theirs[key] for key, old in runner.tensors(side).items()}
        self._moved += moves
        _moved.update(moves)
        self._drop_delegate(line)

    def _measure(self, verdicts: SpeedVerdicts, address: int) -> None:
        """Times the two further spares, as calls may change a model's state."""

        def call_of(spare: Runner, gpu: AddedDelegate | None = None) -> Callable[[], object]:
            if gpu:
                spare.require("ModifyGraphWithDelegate", gpu.address)
            return partial(self._twins(spare)[address].require, "Invoke")

        ours, stock = (partial(call_of, each) for each in self._spares[1:])
        with interrupts.suppress(*FAILURES):  # the real call shows whose failure it is
            if (verdict := verdicts.judge(self.gpu, ours, stock)).is_loss:
                self._move_to(self._twins(self._spares[0]), str(verdict))
        while len(self._spares) > 1:
            self._spares.pop().call("Delete")
        self._verdicts = None


def _is_unwrapped(attribute: tuple[str, Any]) -> bool:
    """Whether a library has kept a function that would miss the move to a stock interpreter."""
    name, function = attribute
    return name.startswith(hook.C_API_PREFIXES) and type(function).__module__ != __name__


def _runner_of(interpreter: Runner, kind: str, signature: bytes) -> Runner:
    if kind == interpreter.kind:
        return interpreter
    return Runner(interpreter.library, kind, interpreter.call("GetSignatureRunner", signature))


def wrapped(library: Any, function: Any) -> Any:
    """The same function, which still takes the program's own types, with our part around it."""
    name, address = function.__name__, _address(function)
    method = name.removeprefix("TfLiteInterpreter").removeprefix("TfLiteSignatureRunner")
    handle = HANDLERS.get(name) or HANDLERS.get(method)
    own, base = CLibrary(library), type(function)
    plain = CFUNCTYPE(c_int, c_void_p)(address)

    class Function(base):  # type: ignore[valid-type, misc]
        _flags_, _restype_ = base._flags_, base._restype_

        def __call__(self, *arguments: Any) -> Any:
            call = super().__call__
            if (
                method in GUARDED
                and arguments
                and (guard := _guards.get(at := _address(arguments[0])))
            ):
                status = GUARDED[method](guard, at, plain)
                return self.errcheck(status, self, arguments) if self.errcheck else status
            if handle and arguments:
                return handle(own, partial(_call_moved, call), *arguments)
            return _call_moved(call, *arguments) if _moved and arguments else call(*arguments)

    result = Function(address)
    result.__name__ = name
    return result


def _address(pointer: Any) -> int:
    return pointer if type(pointer) is int else ctypes.cast(pointer, c_void_p).value or 0


def _call_moved(call: Call, first: Any, *others: Any) -> Any:
    if new := _moved and _moved.get(_address(first)):
        first = new if type(first) is int else ctypes.cast(new, type(first))
    return call(first, *others)


def _create(library: CLibrary, call: Call, model: Any, options: Any = None) -> Any:
    result = call(model, options)
    if (address := _address(result)) and (installer := hook.installer()):
        installer.attend(Handles(library, address, _address(model), _address(options)))
    return result


def _delete(_: CLibrary, call: Call, interpreter: Any) -> Any:
    guard = _guards.get(_address(interpreter))
    return guard.delete() if guard else call(interpreter)


def _get_runner(_: CLibrary, call: Call, interpreter: Any, signature: Any) -> Any:
    result, guard = call(interpreter, signature), _guards.get(_address(interpreter))
    if guard and guard.is_delegated and _address(result):
        guard.add_runner(_address(result), ctypes.string_at(signature))
    return result


def _delete_runner(_: CLibrary, call: Call, runner: Any) -> Any:
    result = call(runner)
    if guard := _guards.get(address := _address(runner)):
        guard.forget_runner(address)
        _moved.pop(address, None)
    return result


def _resize(_: CLibrary, call: Call, runner: Any, *arguments: Any) -> Any:
    if guard := _guards.get(address := _address(runner)):
        guard.note_resize(address)
    return call(runner, *arguments)


def _note_options(change: Callable[[int], None]) -> Call:
    def handle(_: CLibrary, call: Call, options: Any, *arguments: Any) -> Any:
        change(_address(options))
        return call(options, *arguments)

    return handle


GUARDED = {"AllocateTensors": CApiGuard.allocate, "Invoke": CApiGuard.invoke}
# By a function's whole name, or by the part that an interpreter's and a runner's share.
HANDLERS: dict[str, Call] = {
    "TfLiteInterpreterCreate": _create,
    "TfLiteInterpreterDelete": _delete,
    "TfLiteInterpreterGetSignatureRunner": _get_runner,
    "TfLiteSignatureRunnerDelete": _delete_runner,
    "TfLiteInterpreterOptionsAddDelegate": _note_options(_options_with_delegates.add),
    "TfLiteInterpreterOptionsDelete": _note_options(_options_with_delegates.discard),
    "ResizeInputTensor": _resize,
}
