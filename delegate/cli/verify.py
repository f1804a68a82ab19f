"""`delegate verify`: is the answer right?"""

from dataclasses import asdict
from pathlib import Path

import click

from delegate import Options
from delegate.cli.framework import Exit, Result, delegate_options, subcommand, threads_of
from delegate.cli.inputs import InputFiles, input_flags
from delegate.cli.output import Block
from delegate.cli.photos import Normalisation
from delegate.measuring import interpreters
from delegate.measuring.comparison import Reference
from delegate.measuring.model_file import read_model
from delegate.measuring.trial import Trial


@subcommand("model.tflite --backend opencl", "model.tflite --input cat.jpg --fp16")
@input_flags
@click.option("--seed", type=click.IntRange(0), default=0, help="For made-up inputs.")
@delegate_options
def verify(
    model: str,
    paths: tuple[Path, ...],
    more: tuple[Path, ...],
    mean: str | None,
    std: str | None,
    seed: int,
    options: Options,
) -> Result:
    """Compares MODEL's answer with the stock interpreter's, and names the first wrong layer.

    Rounding piles up in quantized models and in float16, so those are judged layer by layer.
    """
    content, files = read_model(model), InputFiles([*paths, *more], Normalisation(mean, std))
    details = interpreters.parse(content).get_input_details()
    inputs = files.read(details) if files.paths else interpreters.seeded_inputs(details, seed)
    with Trial(Reference(content, threads_of(options), inputs), options) as trial:
        verdict, report = trial.verdict(thorough=True), trial.report
    total = sum(subgraph.node_count for subgraph in report.subgraphs)
    text: list[Block] = [
        f"device: {report.device}",
        f"delegated: {total - len(report.left)} of {total} nodes",
        f"difference: {verdict.difference:.1e} (rounding explains {verdict.allowed:.1e})",
    ]
    if verdict.layers_checked:
        text.append(f"layers: {verdict.layers_checked} compared one by one, which decides")
    text.append(f"result: FAILED, {verdict.problem}" if verdict.problem else "result: ok")
    data = {"passed": not verdict.problem, **asdict(verdict), "report": report.to_dict()}
    return Result(data, text, Exit.CHECK_FAILED if verdict.problem else Exit.OK)
