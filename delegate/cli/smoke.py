"""`delegate smoke`: checks a model on each backend, and gives a table or JUnit XML."""

import json
import logging
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import click

from delegate import GpuBackend, list_backends
from delegate.cli.framework import Exit, Result, parse_options, subcommand, with_flags
from delegate.cli.output import Block, printable, table
from delegate.cli.workload import workload_flags
from delegate.errors import InputError
from delegate.measuring.interpreters import read_model

BUILT_IN = "built-in MobileNet"

log = logging.getLogger(__name__)


class Status:
    OK, FAILED = "ok", "failed"
    SKIPPED, MISSING = "skipped", "missing"  # the backend is absent, and it is required or not
    UNCHECKED = "unchecked"  # it needs other shapes, or another signature


@dataclass
class Row:
    """The result of checking one model on one backend."""

    backend: str  # as asked for
    model: str
    status: str
    problem: str | None = None
    ran_on: str | None = None
    device: str | None = None
    driver: str | None = None
    is_software: bool | None = None
    tried_first: list[str] = field(default_factory=list)
    nodes: int | None = None
    delegated: int | None = None
    difference: float | None = None
    milliseconds: float | None = None
    stock_milliseconds: float | None = None

    def cells(self) -> list[str]:
        cells = [self.status, self.backend, Path(self.model).name]
        if self.ran_on:
            is_emulated = bool(self.is_software) and self.ran_on != str(GpuBackend.CPU)
            device = f"{self.device}{' (software)' * is_emulated}"
            cells[1] += f" > {self.ran_on}" * (self.ran_on != self.backend)
            gap = "inf" if self.difference is None else f"{self.difference:.1e}"
            cells += [device, f"{self.delegated} of {self.nodes}", gap]
            times = self.milliseconds, self.stock_milliseconds
            cells += ["-" if time is None else f"{time:.2f}" for time in times]
        return cells


def as_table(rows: Sequence[Row]) -> Block:
    headings = "status backend model device delegated difference ms".split()
    return table([*headings, "stock ms"], (row.cells() for row in rows), range(4, 8))


def notes(rows: Sequence[Row]) -> list[str]:
    def subject(row: Row) -> str:
        if row.status in (Status.SKIPPED, Status.MISSING):
            return f"{row.backend} is not available: "
        if row.status == Status.UNCHECKED:
            return f"{row.model}: "
        return "" if row.backend == "-" else f"{row.backend}, {row.model}: "

    return [f"{subject(row)}{row.problem}" for row in rows if row.problem]


def write_junit(path: Path, suites: Mapping[str, Sequence[Row]]) -> None:
    root = ElementTree.Element("testsuites")
    for name, rows in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", name=printable(name), errors="0")
        for row in rows:
            names = {"classname": printable(f"{name}.{row.backend}"), "name": printable(row.model)}
            case = ElementTree.SubElement(suite, "testcase", names)
            if row.status != Status.OK:
                tag = "skipped" if row.status == Status.SKIPPED else "failure"
                ElementTree.SubElement(case, tag, message=printable(row.problem or ""))
            ElementTree.SubElement(case, "system-out").text = printable("  ".join(row.cells()))
        for count, tag in (("tests", "."), ("failures", "failure"), ("skipped", "skipped")):
            suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def smoke_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    seconds, file = click.FloatRange(0, min_open=True), click.Path(dir_okay=False, path_type=Path)
    names: dict[str, Any] = {"multiple": True, "metavar": "NAME"}
    return with_flags(
        function,
        click.argument("models", nargs=-1),
        click.option("--backend", "chosen", **names, help="Check only these."),
        click.option("--require", **names, help="Fail if this backend is missing."),
        click.option("--timeout", type=seconds, default=600, help="Seconds a row."),
        click.option("--junit", type=file, help="Write JUnit XML."),
    )


def exit_code(rows: Sequence[Row]) -> Exit:
    statuses = {row.status for row in rows}
    if Status.FAILED in statuses:
        return Exit.CHECK_FAILED
    if Status.UNCHECKED in statuses:
        return Exit.BAD_INPUT
    return Exit.UNAVAILABLE if Status.MISSING in statuses else Exit.OK


@subcommand("", "model.tflite --require opencl --junit smoke.xml", "--backend unset --json")
@smoke_flags
@workload_flags
def smoke(
    models: tuple[str, ...],
    chosen: tuple[str, ...],
    require: tuple[str, ...],
    timeout: float,
    junit: Path | None,
    shapes: tuple[str, ...],
    signature: str | None,
) -> Result:
    """Checks delegation, the answer and the time of MODELS, on each backend.

    With no model it builds a MobileNet-shaped one. Each row runs in a process of its own, so a
    driver that crashes or hangs fails only that row.
    """
    required = [str(parse_options({"backend": name}).backend) for name in (*chosen, *require)]
    everything = [] if chosen else [str(backend.name) for backend in list_backends()]
    rows, usable = [], [] if models else [BUILT_IN]
    for model in models:
        try:
            read_model(model)
            usable.append(model)
        except InputError as error:
            rows.append(Row("-", model, Status.FAILED, str(error)))
    bad_files = bool(rows)
    for backend in dict.fromkeys(everything + required):
        for model in list(usable):
            log.info("checking %s on %s", model, backend)
            job = [backend, model if models else "", signature or "", *shapes]
            rows.append(row := _in_child(job, timeout))
            if row.status == Status.UNCHECKED:  # it would be so on any backend
                usable.remove(model)
            if row.status == Status.SKIPPED:
                row.status = Status.MISSING if backend in required else Status.SKIPPED
                break
    if junit:
        write_junit(junit, {"delegate": rows})
    code = Exit.BAD_INPUT if bad_files else exit_code(rows)
    data = {"passed": not code, "rows": list(map(asdict, rows))}
    is_unchecked = code == Exit.BAD_INPUT and not bad_files
    outcome = "not checked" if is_unchecked else "FAILED" if code else "ok"
    return Result(data, [as_table(rows), *notes(rows), f"result: {outcome}"], code)


def _in_child(job: Sequence[str], timeout: float) -> Row:
    """Checks one row in a process of its own.

    `job` has the backend, the model, the signature and then any shapes.
    """
    # Files and not pipes, which a driver's own child could hold open.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as noise:
        answer = Path(folder, "row.json")
        command = [sys.executable, "-m", "delegate.cli.smoke_child", str(answer), *job]
        try:
            status = subprocess.run(command, stdout=noise, stderr=noise, timeout=timeout).returncode
        except subprocess.TimeoutExpired:
            problem = f"it gave no answer in {timeout:g} s"
        else:
            if not status:
                return Row(**json.loads(answer.read_text()))
            noise.seek(0)
            last = noise.read().decode(errors="replace").strip().splitlines()[-1:]
            cause = signal.strsignal(-status) if status < 0 else f"exit code {status}"
            problem = " ".join([f"it crashed ({cause})", *last])
    return Row(job[0], job[1] or BUILT_IN, Status.FAILED, problem)
