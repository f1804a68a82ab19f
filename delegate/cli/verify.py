"""`delegate verify`: checks a model's answer against the stock interpreter's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from delegate import Options
from delegate.cli.files.inputs import InputFiles, input_flags
from delegate.cli.files.media import Normalisation
from delegate.cli.files.metadata import read_metadata
from delegate.cli.framework import Exit, Result, delegate_options, subcommand, threads_of
from delegate.cli.output import Block
from delegate.cli.workload import Workload, one_workload, workload_flags, workloads
from delegate.errors import InputError
from delegate.graph import Array
from delegate.measuring.comparison import Reference
from delegate.measuring.exported import ExportedLibrary
from delegate.measuring.interpreters import read_model
from delegate.measuring.trial import Trial, Verdict
from delegate.report import device_labels

References = Mapping[str | None, Callable[[], Reference]]  # by signature, each made when it is due
Findings = tuple[dict[str | None, Verdict], list[Block], dict[str, Any]]  # with text, and with JSON


@subcommand(
    "model.tflite --backend opencl",
    "model.tflite --input cat.jpg --fp16",
    "model.tflite --shape 1,1280",
    "model.tflite --library libmodel.so",
)
@input_flags
@workload_flags
@click.option("--seed", type=click.IntRange(0), default=0, help="For made-up inputs.")
@click.option(
    "--library",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Check this exported library.",
)
@delegate_options
def verify(
    model: str,
    paths: tuple[Path, ...],
    more: tuple[Path, ...],
    mean: str | None,
    std: str | None,
    sample_rate: int | None,
    shapes: tuple[str, ...],
    signature: str | None,
    seed: int,
    library: Path | None,
    options: Options,
) -> Result:
    """Compares MODEL's answer with the stock interpreter's, and names the first wrong layer.

    Rounding piles up in quantized models and in float16, so those are judged layer by layer.
    A dynamic-range model is compared with its weights as floats.
    Made-up inputs go to every signature. Files go to one, and of a long sound only its start.
    """
    content, inputs = read_model(model), None
    if paths or more:
        (workload,) = chosen = [one_workload(content, signature, shapes)]
        metadata = read_metadata(workload)
        files = InputFiles(workload.inputs, metadata, Normalisation(mean, std), sample_rate)
        inputs = files.read([*paths, *more]).calls[0]
    else:
        chosen = workloads(content, signature, shapes)
    references = {x.signature: partial(_reference, x, inputs, seed, options) for x in chosen}
    if library:
        verdicts, text, data = _check_library(content, references, library, options)
    else:
        verdicts, text, data = _check_delegate(references, options)
    for key, verdict in verdicts.items():
        text += (
            [f"signature {key}:", *(f"  {x}" for x in _lines(verdict))] if key else _lines(verdict)
        )
    key, worst = max(verdicts.items(), key=lambda x: (bool(x[1].problem), x[1].difference))
    where = f"in signature {key}, " if key else ""
    text.append(f"result: FAILED, {where}{worst.problem}" if worst.problem else "result: ok")
    data = {"passed": not worst.problem, **asdict(worst), **data}
    data["signatures"] = {key: asdict(verdict) for key, verdict in verdicts.items() if key}
    return Result(data, text, Exit.CHECK_FAILED if worst.problem else Exit.OK)


def _reference(
    workload: Workload, given: Sequence[Array] | None, seed: int, options: Options
) -> Reference:
    inputs = given or workload.seeded_inputs(seed)
    with workload.explained(given):
        return Reference(workload.content, threads_of(options), inputs, workload.signature)


def _check_delegate(references: References, options: Options) -> Findings:
    verdicts, devices = {}, list[str]()
    for key, reference in references.items():
        with Trial(reference(), options) as trial:
            verdicts[key], report = trial.verdict(thorough=True), trial.report
        devices += device_labels(report)
    total = sum(subgraph.node_count for subgraph in report.subgraphs)
    text: list[Block] = [
        f"device: {', '.join(dict.fromkeys(devices))}",
        f"delegated: {total - len(report.left)} of {total} nodes",
    ]
    return verdicts, text, {"report": report.to_dict()}


def _check_library(
    content: bytes, references: References, path: Path, options: Options
) -> Findings:
    library = ExportedLibrary(path, options)
    if not (partitions := library.partitions_in(content)):
        raise InputError(f"{path} takes no nodes of this model; its own line above says why")
    verdicts = {key: library.verdict(reference()) for key, reference in references.items()}
    text: list[Block] = [f"library: {path}", f"partitions: {partitions}"]
    return verdicts, text, {"library": str(path), "partitions": partitions}


def _lines(verdict: Verdict) -> list[str]:
    lines = [f"difference: {verdict.difference:.1e} (rounding explains {verdict.allowed:.1e})"]
    if verdict.stock_difference is not None:
        stock = f"{verdict.stock_difference:.1e}"
        lines.append(f"reference: the weights as floats, from which the stock kernels are {stock}")
    if verdict.wrong_stock_layer:
        lines.append(f"note: it is the stock kernels that are off, at {verdict.wrong_stock_layer}")
    if verdict.layers_checked:
        lines.append(f"layers: {verdict.layers_checked} compared one by one, which decides")
    return lines
