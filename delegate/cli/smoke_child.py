"""Checks one row of `delegate smoke`, in a process of its own.

It runs as `python -m`, with a file to write and `check`'s arguments.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from delegate import BackendUnavailableError, Options, load_delegate
from delegate.cli.smoke import BUILT_IN, Row, Status
from delegate.cli.workload import ShapeError, one_workload
from delegate.measuring.comparison import Reference
from delegate.measuring.interpreters import read_model
from delegate.measuring.timing import call_of, time_in_turns
from delegate.measuring.trial import Trial
from delegate.modelbuilder.mobilenet import build_mobilenet
from delegate.process.cores import core_count


def check(backend: str, model: str, signature: str = "", *shapes: str) -> Row:
    row, options = Row(backend, model or BUILT_IN, Status.FAILED), Options(backend=backend)
    try:
        load_delegate(options).close()
    except BackendUnavailableError as error:
        row.status, row.problem = Status.SKIPPED, str(error).removeprefix(f"{backend}: ")
        return row
    try:
        workload = one_workload(read_model(model or build_mobilenet()), signature, shapes)
        with workload.explained():
            inputs = workload.seeded_inputs()
            reference = Reference(workload.content, core_count(), inputs, workload.signature)
        _fill(row, reference, options)
    except ShapeError as error:
        row.backend, row.status, row.problem = "-", Status.UNCHECKED, str(error)
    except (RuntimeError, ValueError) as error:
        row.problem = str(error)
    return row


def _fill(row: Row, reference: Reference, options: Options) -> None:
    with Trial(reference, options) as trial:
        verdict, report = trial.verdict(), trial.report
        ours, stock = time_in_turns([trial.call, call_of(reference.stock, reference.inputs)], 0.3)
    row.ran_on, row.device = str(report.backend), report.device.name
    row.driver, row.is_software = report.device.driver, report.device.is_software
    row.tried_first = list(map(str, report.attempts))
    row.nodes = sum(subgraph.node_count for subgraph in report.subgraphs)
    row.delegated, row.difference = row.nodes - len(report.left), verdict.difference
    row.milliseconds, row.stock_milliseconds = ours.median_ms, stock.median_ms
    row.problem = verdict.problem if report.partitions else "no node was delegated"
    row.status = Status.FAILED if row.problem else Status.OK


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(asdict(check(*sys.argv[2:]))))
