"""Says so when a program under `delegate exec` ends with no model having reached the delegate.

The outermost Python speaks for all those that it starts. One of those that meets a model leaves an
empty file to say so. Like the hook, this file is loaded by its path, and imports little.
"""

from __future__ import annotations

import atexit
import os
import sys

MARK_VARIABLE = "DELEGATE_EXEC_MARK"  # the start of that file's path, from `delegate exec`
WATCHER_VARIABLE = "DELEGATE_EXEC_WATCHER"  # the outermost Python's process
OWN_RUNTIME = "runs its models in its own copy of TFLite, which takes no delegate"
# By a package that the program has imported.
CAUSES = {
    "mediapipe": f"MediaPipe {OWN_RUNTIME}",
    "litert_lm": f"LiteRT-LM {OWN_RUNTIME}",
    "tflite_support": f"the Task Library {OWN_RUNTIME}",
    "onnxruntime": "ONNX Runtime does not run .tflite models",
    "torch": "PyTorch does not run .tflite models",
}
NO_MODEL = "the program loaded no model through Interpreter, CompiledModel or the C API by ctypes"

_has_met_a_model = False


def watch(as_json: bool) -> None:
    if os.environ.setdefault(WATCHER_VARIABLE, str(os.getpid())) == str(os.getpid()):
        atexit.register(_report, os.getpid(), _mark(), as_json)


def note_model() -> None:
    global _has_met_a_model
    is_inner = os.environ.get(WATCHER_VARIABLE, str(os.getpid())) != str(os.getpid())
    try:
        if is_inner and not _has_met_a_model and MARK_VARIABLE in os.environ:
            os.close(os.open(_mark(), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except OSError:  # another has left it
        pass
    _has_met_a_model = True


def _mark() -> str:
    return os.environ.get(MARK_VARIABLE, "") + os.environ[WATCHER_VARIABLE]


def _report(watcher: int, mark: str, as_json: bool) -> None:
    if os.getpid() != watcher:  # a forked child
        return
    try:
        return os.remove(mark)
    except OSError:
        may_use_it_itself = "delegate.factory" in sys.modules
        if _has_met_a_model or may_use_it_itself or not sys.stderr or sys.stderr.closed:
            return
    cause = next((x for package, x in CAUSES.items() if package in sys.modules), NO_MODEL)
    text = f"nothing was delegated: {cause}"
    sys.stderr.write(
        f'{{"delegate": "{text}", "report": null}}\n' if as_json else f"delegate: {text}\n"
    )
