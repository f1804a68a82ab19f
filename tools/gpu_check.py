"""`python -m tools.gpu_check`: what to run on a machine with a real GPU."""

import logging
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import click

from delegate import BackendUnavailableError, Options, __version__, list_backends, load_delegate
from delegate.cli.framework import Exit, Result, parse_options, subcommand
from delegate.cli.output import Block, as_json
from delegate.modelbuilder.mobilenet import build_mobilenet
from delegate.process.cores import core_count
from tools.benchmark import summary
from tools.measurement import Record, measure, model_files

log = logging.getLogger("delegate.tools")

PROJECT = Path(__file__).parents[1]
TESTS = (
    "tests/ops",
    "tests/codegen",
    "tests/lowering/test_float16.py",
    "tests/lowering/test_half_sums.py",
    "tests/runtime/test_autotuning.py",
)
MOST_WORKERS = 8  # each has a context on the GPU
TESTS_SHARE = 0.5  # of a backend's time. The models get all that the tests leave.
TIMING_SECONDS, STOPPING_SECONDS, LEAST_MODEL_SECONDS = 0.3, 10, 5


@subcommand("", "my_models/ --output results.json", program="python -m tools.gpu_check")
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--backend", "names", multiple=True, help="Check only these, software drivers too.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), default="gpu_check.json")
@click.option("--minutes", type=click.FloatRange(0), default=9, help="The time to fit in.")
def main(paths: tuple[Path, ...], names: tuple[str, ...], output: Path, minutes: float) -> Result:
    """Runs the op tests and the models in PATHS on each hardware backend, and writes JSON.

    It needs the [dev] extra, and no network. With no PATHS it builds a MobileNet-shaped model.
    What does not fit in the time is listed as not run.
    """
    deadline = time.monotonic() + minutes * 60
    backends = [parse_options({"backend": name}).backend for name in names] or [
        backend.name
        for backend in list_backends()
        if backend.available() and not all(device.is_software for device in backend.devices())
    ]
    if not backends:
        raise BackendUnavailableError("there is no hardware GPU; see delegate devices")
    data: Record = {"version": __version__, "platform": platform.platform(), "backends": {}}
    text, passed = list[Block](), True
    with tempfile.TemporaryDirectory() as scratch:
        (built := Path(scratch, "mobilenet.tflite")).write_bytes(build_mobilenet())
        for position, backend in enumerate(backends):
            options = Options(backend=backend, num_threads=core_count())
            share = (deadline - time.monotonic()) / (len(backends) - position)
            found = _check(options, model_files(paths) or [built], share, Path(scratch))
            data["backends"][str(backend)], tests = found, found["tests"]
            output.write_text(as_json(data))  # as it goes, in case a driver stops the machine
            passed &= bool(tests["passed"]) and not tests["failed"]
            passed &= not any(record["problem"] for record in found["models"])
            text += [f"== {backend} on {found['device']['name']}", *summary(found["models"])]
            text += [f"op tests: {tests['passed']} passed, {len(tests['failed'])} failed"]
            text += [f"not run, for want of time: {', '.join(found['not_run']) or 'nothing'}"]
    return Result(data, [*text, f"written to {output}"], Exit.OK if passed else Exit.CHECK_FAILED)


def _check(options: Options, models: list[Path], seconds: float, scratch: Path) -> Record:
    deadline = time.monotonic() + seconds
    with load_delegate(options) as gpu:
        device = gpu.report.to_dict()["device"]
    log.info("running the op tests on %s", options.backend)
    tests = _op_tests(str(options.backend).lower(), seconds * TESTS_SHARE, scratch)
    records, not_run = list[Record](), [] if tests["finished"] else ["some op tests"]
    for path in models:
        log.info("timing %s on %s", path.name, options.backend)
        left = deadline - time.monotonic()
        record = left > LEAST_MODEL_SECONDS and measure(path, options, True, TIMING_SECONDS, left)
        # One that hangs with all the time to itself has failed. A later one has only run out.
        if not record or (records and not record["sides"] and time.monotonic() >= deadline):
            not_run.append(path.name)
        else:
            records.append(record)
    return {"device": device, "tests": tests, "models": records, "not_run": not_run}


def _op_tests(backend: str, seconds: float, scratch: Path) -> Record:
    results, workers = scratch / f"{backend}.xml", min(core_count(), MOST_WORKERS)
    command = [sys.executable, "-m", "pytest", *TESTS, f"--backends={backend}", "-k", backend]
    command += [f"--numprocesses={workers}", f"--junitxml={results}", "-p", "no:cacheprovider"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # pytest would inherit ignoring it
    with subprocess.Popen(command, cwd=PROJECT, stdout=subprocess.DEVNULL) as running:
        for stop, patience in ((signal.SIGINT, seconds), (signal.SIGKILL, STOPPING_SECONDS)):
            with suppress(subprocess.TimeoutExpired):
                running.wait(patience)
            running.send_signal(stop)  # pytest writes its results when it is interrupted
    if not results.exists():
        return {"finished": False, "passed": 0, "failed": {"pytest": "it wrote no results"}}
    cases = ElementTree.parse(results).findall("*/testcase[@name]")
    failed = {
        case.get("name"): fault.get("message")
        for case in cases
        for fault in case
        if fault.tag in ("failure", "error")
    }
    passed = sum(len(case) == 0 for case in cases)
    return {"finished": running.returncode in (0, 1), "passed": passed, "failed": failed}


if __name__ == "__main__":
    main()
