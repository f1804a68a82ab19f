"""Gives each new interpreter the delegate, and passes those settings on to child processes."""

import inspect
import json
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from delegate.factory import GpuDelegate
from delegate.gpu_backend import GpuBackend
from delegate.installing.guard import Guard
from delegate.installing.hook import SETTINGS_VARIABLE
from delegate.installing.recipe import AddedDelegate, ModelContent, ModelFile, Recipe
from delegate.installing.verdicts import SpeedVerdicts
from delegate.options import Options
from delegate.process import interrupts
from delegate.report import Report, as_plain_data

log = logging.getLogger(__name__)

Style = Literal["quiet", "text", "json"]  # of the line for each interpreter
# What the bridge and the interpreter put around the cause of a failure.
WRAPPING = re.compile(r"delegate: |Node number \d+ \(GpuDelegate\) failed to \w+\.")

STARTUP = Path(__file__).with_name("startup")


class Installer:
    """Adds the delegate to each new interpreter, and says what has become of it."""

    def __init__(self, options: Options, measure: bool, style: Style = "quiet") -> None:
        unset = options.backend is GpuBackend.UNSET
        self._options = replace(options, backend=GpuBackend.AUTO) if unset else options
        self._measure, self._style = measure, style
        self._guards: weakref.WeakKeyDictionary[Guard, None] = weakref.WeakKeyDictionary()
        self._warnings: set[str] = set()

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
            self._warn(str(error) or repr(error))

    def _attach(self, interpreter: Any, recipe: Recipe) -> None:
        if any(isinstance(each, GpuDelegate) for each in interpreter._delegates):
            return self._say("the program has given this interpreter the delegate itself")
        if recipe.wants_reference_kernels:
            return self._say("using the stock interpreter, as the program asks for BUILTIN_REF")
        gpu = AddedDelegate(self._options)
        verdicts = SpeedVerdicts(recipe, gpu.options) if self._measure else None
        verdict = verdicts.recall(gpu.report) if verdicts and gpu.options.forces_backend else None
        if verdict and verdict.is_loss:
            return self._say(str(verdict))
        guard = Guard(interpreter._interpreter, recipe, gpu, verdicts, self._say, self._warn)
        interpreter._interpreter = guard.stand_in()
        self._guards[guard] = None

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
    return {
        **os.environ,
        "PYTHONPATH": path,
        SETTINGS_VARIABLE: json.dumps([chosen, measure, style]),
    }


@cache
def inherited_installer(settings: str) -> Installer:
    fields, measure, style = json.loads(settings)
    return Installer(Options(**fields), measure, style)
