"""What the tests of each host share."""

import sys
from pathlib import Path

from delegate.errors import DeviceError
from delegate.installing import verdicts
from delegate.measuring.timing import Timing
from delegate.runtime.runtime import Runtime
from delegate.runtime.session import Session
from tests.installing.test_exec import EXEC, answers, our_lines, run

STEPS = [(Runtime, x) for x in ("__init__", "claim", "open_session")]
STEPS += [(Session, x) for x in ("prepare", "compile", "run")]
PROGRAMS = [sys.executable, Path(__file__).with_name("programs.py")]
# A sitecustomize of the program's own, under which no partition compiles.
BREAKING = "from delegate.runtime.session import Session; Session.compile = lambda _: 1 / 0"


def break_step(monkeypatch, owner, step):
    def broken(*_arguments):
        raise DeviceError("the driver is broken")

    monkeypatch.setattr(Session, "_open_fast_path", lambda _: None)  # it would go round `run`
    monkeypatch.setattr(owner, step, broken)


def time_as(monkeypatch, *milliseconds):
    def timed(calls, _seconds):
        for call in calls:
            call()
        return [Timing(each, each, each) for each in milliseconds]

    monkeypatch.setattr(verdicts, "time_in_turns", timed)
    monkeypatch.setattr(verdicts, "_known", {})


def under_exec(folder, *arguments):
    """Gives the stock answers, then ours and our last line with a sound and a broken delegate."""
    (folder / "sitecustomize.py").write_text(BREAKING)
    runs = [run(*EXEC, *PROGRAMS, *arguments, **x) for x in ({}, {"PYTHONPATH": str(folder)})]
    return answers(run(*PROGRAMS, *arguments)), *((answers(x), our_lines(x)[-1]) for x in runs)
