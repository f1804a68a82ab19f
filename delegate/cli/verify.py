"""`delegate verify`: checks a model's answer against the stock interpreter's."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from delegate import Options, Report
from delegate.cli.files.inputs import InputFiles, input_flags
from delegate.cli.files.media import Normalisation
from delegate.cli.files.metadata import read_metadata
from delegate.cli.framework import Exit, Result, delegate_options, subcommand, threads_of
from delegate.cli.output import Block
from delegate.cli.workload import Workload, one_workload, workload_flags, workloads
from delegate.graph import Array
from delegate.measuring.comparison import Reference
from delegate.measuring.interpreters import read_model
from delegate.measuring.trial import Trial, Verdict
from delegate.report import device_labels


@subcommand(
    "model.tflite --backend opencl",
    "model.tflite --input cat.jpg --fp16",
    "model.tflite --shape 1,1280",
)
@input_flags
@workload_flags
@click.option("--seed", type=click.IntRange(0), default=0, help="For made-up inputs.")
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
    verdicts, devices = {}, list[str]()
    for workload in chosen:
        verdicts[workload.signature], report = _check(workload, inputs, seed, options)
        devices += device_labels(report)
    total = sum(subgraph.node_count for subgraph in report.subgraphs)
    text: list[Block] = [
        f"device: {', '.join(dict.fromkeys(devices))}",
        f"delegated: {total - len(report.left)} of {total} nodes",
    ]
    for key, verdict in verdicts.items():
        text += (
            [f"signature {key}:", *(f"  {x}" for x in _lines(verdict))] if key else _lines(verdict)
        )
    key, worst = max(verdicts.items(), key=lambda x: (bool(x[1].problem), x[1].difference))
    where = f"in signature {key}, " if key else ""
    text.append(f"result: FAILED, {where}{worst.problem}" if worst.problem else "result: ok")
    data = {"passed": not worst.problem, **asdict(worst), "report": report.to_dict()}
    data["signatures"] = {key: asdict(verdict) for key, verdict in verdicts.items() if key}
    return Result(data, text, Exit.CHECK_FAILED if worst.problem else Exit.OK)


def _check(
    workload: Workload, given: Sequence[Array] | None, seed: int, options: Options
) -> tuple[Verdict, Report]:
    inputs = given or workload.seeded_inputs(seed)
    with workload.explained(given):
        reference = Reference(workload.content, threads_of(options), inputs, workload.signature)
    with Trial(reference, options) as trial:
        return trial.verdict(thorough=True), trial.report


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
