"""The smoke check with no Python on the device: an exported library, and a small runner for it."""

import logging
import math
import re
import secrets
import shlex
import signal
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from android import cutting
from android.remote import SHORT_SECONDS, Remote, RemoteError
from delegate.cli.export import entries_of
from delegate.cli.smoke import BUILT_IN, Row, Status
from delegate.cli.workload import ShapeError, one_workload
from delegate.export.exporter import Request, export
from delegate.export.gpus import APIS
from delegate.export.linking import Toolchain
from delegate.export.partitions import Bodies
from delegate.export.platforms import PLATFORMS
from delegate.export.rehearsal import rehearse
from delegate.gpu_backend import GpuBackend
from delegate.measuring.comparison import Reference
from delegate.measuring.exported import judge
from delegate.measuring.interpreters import read_model
from delegate.modelbuilder.mobilenet import build_mobilenet
from delegate.options import Options
from delegate.process.cores import core_count

log = logging.getLogger("delegate.android")

RUNNER = Path(__file__).with_name("runner.c")
RUNNERS_IMPORTS = "alarm", "dlerror", "__libc_init", "__libc_start_main"
BACKENDS = (*APIS, GpuBackend.CPU)
ARCHITECTURES = {"aarch64": "arm64", "x86_64": "x86_64"}
UNAVAILABLE, KILLED = 3, 128  # exit codes: the runner's, and a shell's base for a signal
PLACED = re.compile(
    r"^delegate: \d+ of \d+ nodes on (.*?)(?: \((open..)(, software)?: (.*)\))?$", re.M
)


@dataclass(frozen=True)
class Subject:
    """What the library takes of a model, with the stock interpreter's answer for that."""

    name: str
    request: Request
    reference: Reference
    nodes: int
    delegated: int


def subject_of(name: str, content: bytes) -> Subject | Row:
    """Prepares a model, or else gives the one row that says why it cannot be checked."""
    try:
        workload = one_workload(content, None, ())
        with workload.explained():
            inputs = workload.seeded_inputs()
            reference = Reference(content, core_count(), inputs)
        counts = []
        while True:
            entry = entries_of([content], (), ())[0][0]
            rehearsal = rehearse(content, [entry], is_standalone=True)
            counts.append(rehearsal.outline.node_count)
            if not (taken := Bodies(rehearsal).nodes_taken):
                return Row("-", name, Status.FAILED, "no node was delegated")
            if not (left := {x.index for x in rehearsal.parts[0].claim.left_nodes()}):
                return Subject(
                    name, Request("model", content, [entry]), reference, counts[0], taken
                )
            content, inputs = cutting.without(content, left, inputs)
            reference = Reference(content, core_count(), inputs)
    except ShapeError as error:
        return Row("-", name, Status.UNCHECKED, str(error))
    except (RuntimeError, ValueError) as error:
        return Row("-", name, Status.FAILED, str(error))


def platform_of(remote: Remote) -> str:
    answer = remote.execute("uname -m; [ -e /system/bin/linker64 ] && echo android", SHORT_SECONDS)
    words = answer.output.split()  # a login script may print first
    system = words.pop() if words[-1:] == ["android"] else "linux"
    if not (words and words[-1] in ARCHITECTURES):
        found = words[-1] if words else answer.last_words
        raise RemoteError(f"it needs a 64-bit Arm or x86 system, and uname -m says: {found}")
    return f"{system}-{ARCHITECTURES[words[-1]]}"


class NativeCheck:
    """The check of some models, on any number of devices. `required` are among the `backends`."""

    def __init__(
        self,
        models: Sequence[str],
        backends: Sequence[str],
        required: Sequence[str],
        environment: Mapping[str, str],
        timeout: float,
    ) -> None:
        contents = {name: read_model(name) for name in models} or {BUILT_IN: build_mobilenet()}
        prepared = [subject_of(*pair) for pair in contents.items()]
        self._subjects = [each for each in prepared if isinstance(each, Subject)]
        self._unusable = [each for each in prepared if isinstance(each, Row)]
        self._backends, self._required = backends, required
        self._environment, self._seconds = environment, math.ceil(timeout)
        self._jobs = [(x, at) for x in backends for at in range(len(self._subjects))]
        self._files: dict[str, dict[str, bytes]] = {}  # by platform

    def prepare(self, platform: str) -> None:
        """Exports the models for one kind of device."""
        log.info("exporting for %s", platform)
        toolchain, asked = Toolchain(PLATFORMS[platform]), set(self._backends)
        apis = [x for x in APIS if asked & {str(x), str(GpuBackend.UNSET), str(GpuBackend.AUTO)}]
        files = self._files[platform] = {"runner": toolchain.link_program(RUNNER, RUNNERS_IMPORTS)}
        for at, subject in enumerate(self._subjects):
            contents, _ = export([subject.request], PLATFORMS[platform], False, True, apis)
            files[f"lib{at}.so"] = toolchain.link(contents, f"lib{at}.so")
            files[f"{at}.tflite"] = subject.request.content
            files[f"{at}.inputs"] = b"".join(each.tobytes() for each in subject.reference.inputs)
        settings = [f"{name}={value}" for name, value in self._environment.items()]
        lines = ["chmod u+x runner"]
        for backend, at in self._jobs:
            words = f"./lib{at}.so", f"{at}.tflite", f"{at}.inputs", backend, str(self._seconds)
            command = shlex.join(["env", *settings, "./runner", *words])
            lines.append(f"echo '== row'; {command} 2>&1; printf '\\n== status %d\\n' $?")
        files["rows.sh"] = "\n".join([*lines, ""]).encode()

    def run(self, remote: Remote, platform: str) -> str:
        """Runs each row in a process of its own, leaves nothing, and gives what was printed."""
        folder = f"{remote.scratch}/delegate-{secrets.token_hex(8)}"
        if (made := remote.execute(f"mkdir -m 700 {folder}", SHORT_SECONDS)).status:
            raise RemoteError(f"the files could not be copied to it: {made.last_words}")
        try:
            for name, content in self._files[platform].items():
                remote.upload(content, f"{folder}/{name}")
        except RemoteError:
            with suppress(RemoteError):
                remote.execute(f"rm -rf {folder}", SHORT_SECONDS)
            raise
        # In one line, so that the files go even if the connection does not come back.
        line = f"trap 'rm -rf {folder}' EXIT HUP TERM PIPE; cd {folder} && sh rows.sh"
        answer = remote.execute(line, len(self._jobs) * self._seconds + SHORT_SECONDS)
        if answer.output.count("\n== status ") != len(self._jobs):
            raise RemoteError(f"the check did not finish: {answer.last_words}")
        return answer.output

    def rows(self, printed: str) -> list[Row]:
        """Judges what a device printed."""
        rows, absent = list(self._unusable), set()
        parts = re.findall(r"^== row$(.*?)^== status (\d+)$", printed, re.DOTALL | re.MULTILINE)
        for (backend, at), (text, status) in zip(self._jobs, parts, strict=True):
            if backend in absent:
                continue
            rows.append(row := Row(backend, self._subjects[at].name, Status.FAILED))
            if int(status) == UNAVAILABLE:
                row.status = Status.MISSING if backend in self._required else Status.SKIPPED
                row.problem = _last_words(text).partition("not available: ")[2] or _last_words(text)
                absent.add(backend)
            elif int(status):
                row.problem = self._failure(text, int(status))
            else:
                _fill(row, self._subjects[at], text)
        return rows

    def _failure(self, text: str, status: int) -> str:
        if status == KILLED + 14:  # SIGALRM, which Windows does not name
            return f"it gave no answer in {self._seconds} s"
        if status > KILLED and status - KILLED in signal.valid_signals():
            return f"it crashed ({signal.strsignal(status - KILLED)}) {_last_words(text)}".strip()
        return _last_words(text) or f"exit code {status}"


def _last_words(text: str) -> str:
    lines = [x for x in text.splitlines() if x.strip() and not x.startswith(("output ", "nano"))]
    return lines[-1].removeprefix("delegate: ") if lines else ""


def _fill(row: Row, subject: Subject, text: str) -> None:
    reference, placed = subject.reference, PLACED.search(text)
    found = [*map(bytes.fromhex, re.findall(r"^output ([0-9a-f]*)$", text, re.MULTILINE))]
    if not placed or [*map(len, found)] != [each.nbytes for each in reference.answer]:
        row.problem = "its outputs do not have the stock interpreter's sizes"
        return
    pairs = zip(found, reference.answer, strict=True)
    outputs = [np.frombuffer(content, x.dtype).reshape(x.shape) for content, x in pairs]
    row.device, api, is_software, row.driver = placed.groups()
    row.ran_on, row.is_software = (api or "cpu").upper(), bool(is_software or not api)
    row.tried_first = re.findall(r"^delegate: not using (.*)", text, re.MULTILINE)
    verdict = judge(reference, outputs, Options(backend=row.ran_on))
    row.nodes, row.delegated, row.difference = subject.nodes, subject.delegated, verdict.difference
    times = re.findall(r"^nanoseconds (\d+)$", text, re.MULTILINE)
    row.milliseconds, row.problem = statistics.median(map(int, times)) / 1e6, verdict.problem
    row.status = Status.FAILED if row.problem else Status.OK
