"""Gives each new model the delegate, and passes those settings on to child processes."""

import inspect
import json
import logging
import os
import re
import sys
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from delegate.factory import GpuDelegate
from delegate.gpu_backend import GpuBackend
from delegate.installing import c_api, unreached
from delegate.installing.attendant import Attendant, Voice, cause_of
from delegate.installing.compiled_model import CompiledModelGuard, Request
from delegate.installing.guard import Guard
from delegate.installing.hook import SETTINGS_VARIABLE
from delegate.installing.recipe import AddedDelegate, ModelContent, ModelFile, Recipe
from delegate.installing.verdicts import SpeedVerdicts
from delegate.options import Options
from delegate.process import interrupts
from delegate.report import Report, as_plain_data

log = logging.getLogger(__name__)

Style = Literal["quiet", "text", "json"]  # of the line for each model
# What the bridge and the interpreter put around the cause of a failure.
WRAPPING = re.compile(r"delegate: |Node number \d+ \(GpuDelegate\) failed to \w+\.")

AnyGuard = TypeVar("AnyGuard", bound=Attendant)

STARTUP = Path(__file__).with_name("startup")


class Installer:
    """Adds the delegate to each new model, and says what has become of it."""

    def __init__(self, options: Options, measure: bool, style: Style = "quiet") -> None:
        unset = options.backend is GpuBackend.UNSET
        self._options = replace(options, backend=GpuBackend.AUTO) if unset else options
        self._measure, self._style = measure, style
        self._guards: weakref.WeakKeyDictionary[Attendant, None] = weakref.WeakKeyDictionary()
        self._warnings: set[str] = set()
        self._voice = Voice(self._say, self._warn)

    def itself(self) -> "Installer":
        """What the hook asks for."""
        return self

    def reports(self) -> tuple[Report, ...]:
        return tuple(guard.gpu.report for guard in list(self._guards) if guard.is_delegated)

    def initialise(
        self,
        interpreter: Any,
        stock_init: Callable[..., None],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        """Runs in place of the stock `__init__`, and adds the delegate after the program's own."""
        unreached.note_model()
        named, model, problem = dict[str, Any](), None, ""
        try:
            named = inspect.signature(stock_init).bind(None, *arguments, **keywords).arguments
            path, content = named.get("model_path"), named.get("model_content")
            # The file is opened first, to be sure that it is the one that the interpreter gets.
            model = ModelFile(path) if path else ModelContent(content or b"")
        except Exception as error:  # the stock one has its own words for most of these
            interrupts.reraise(error)
            problem = str(error)
        stock_init(interpreter, *arguments, **keywords)
        try:
            if model is None:
                return self._warn(problem)
            if isinstance(model, ModelFile):
                model.check_path()
            self._attach(interpreter, Recipe(interpreter, stock_init, named, model))
        except Exception as error:
            interrupts.reraise(error)
            self._warn(cause_of(error))

    def compile_model(
        self, create: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """Runs in place of the function that makes a CompiledModel's native object."""
        unreached.note_model()
        problem = None
        try:
            request = Request(create, arguments, keywords)
            if reason := request.reason_to_stay_out:
                self._say(f"using the stock accelerators, as {reason}")
            elif chosen := self._delegate_for(request.identity):
                return self._keep(CompiledModelGuard(request, *chosen, self._voice))
        except Exception as error:
            interrupts.reraise(error)
            problem = cause_of(error)
        native = create(*arguments, **keywords)  # if this fails too, the fault is not ours
        if problem:
            self._warn(problem)
        return native

    def c_function(self, library: Any, function: Any) -> Any:
        """What a program gets for a function of the C API that it has looked up."""
        return c_api.wrapped(library, function)

    def attend(self, interpreter: c_api.Handles) -> None:
        """Gives the delegate to an interpreter that a program has made through the C API."""
        unreached.note_model()
        try:
            if reason := interpreter.reason_to_stay_out:
                self._say(f"using the stock interpreter, as {reason}")
            elif chosen := self._delegate_for(None):
                self._keep(c_api.CApiGuard(interpreter, *chosen, self._voice))
        except Exception as error:
            interrupts.reraise(error)
            self._warn(cause_of(error))

    def _attach(self, interpreter: Any, recipe: Recipe) -> None:
        if any(isinstance(each, GpuDelegate) for each in interpreter._delegates):
            return self._say("the program has given this interpreter the delegate itself")
        if recipe.wants_reference_kernels:
            return self._say("using the stock interpreter, as the program asks for BUILTIN_REF")
        if chosen := self._delegate_for(recipe.identity):
            guard = Guard(interpreter._interpreter, recipe, *chosen, self._voice)
            interpreter._interpreter = self._keep(guard).stand_in()

    def _delegate_for(
        self, identity: Callable[[], str] | None
    ) -> tuple[AddedDelegate, SpeedVerdicts | None] | None:
        """A delegate and its verdicts, or None for a model that is known to be faster without."""
        gpu = AddedDelegate(self._options)
        verdicts = SpeedVerdicts(identity and identity(), gpu.options) if self._measure else None
        verdict = verdicts.recall(gpu.report) if verdicts and gpu.options.forces_backend else None
        if verdict and verdict.is_loss:
            self._say(str(verdict))
            return None
        return gpu, verdicts

    def _keep(self, guard: AnyGuard) -> AnyGuard:
        self._guards[guard] = None
        return guard

    def _say(self, text: str, report: Report | None = None) -> None:
        log.info("%s", text)
        if self._style != "quiet" and sys.stderr:
            line = f"delegate: {text}"
            if self._style == "json":
                line = json.dumps({"delegate": text, "report": report and report.to_dict()})
            with interrupts.suppress(OSError, ValueError):  # a daemon may have closed it
                sys.stderr.write(line + "\n")  # in one piece, as processes share it

    def _warn(self, cause: str) -> None:
        """Warns once of each cause for using the stock interpreter.

        It is logged, as a program may turn Python's warnings into errors.
        """
        cause = " ".join(WRAPPING.sub(" ", cause).split()) or cause
        if cause not in self._warnings:
            self._warnings.add(cause)
            log.warning("delegate: using the stock interpreter: %s", cause)


def environment_for(options: Options, measure: bool, style: Style) -> Mapping[str, str]:
    """The environment that takes `delegate exec`'s settings to a program and all that it starts."""
    fields, defaults = as_plain_data(options), as_plain_data(Options())
    if options.serialization_dir:  # the program may change its folder
        fields["serialization_dir"] = os.path.abspath(os.path.expanduser(options.serialization_dir))
    chosen = {name: value for name, value in fields.items() if value != defaults[name]}
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    folder = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
    return {
        unreached.MARK_VARIABLE: os.path.join(folder, f"delegate-{uuid.uuid4()}-"),
        **os.environ,
        "PYTHONPATH": path,
        SETTINGS_VARIABLE: json.dumps([chosen, measure, style]),
    }


@cache
def inherited_installer(settings: str) -> Installer:
    fields, measure, style = json.loads(settings)
    return Installer(Options(**fields), measure, style)
