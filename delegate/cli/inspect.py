"""`delegate inspect`: will this model be delegated?"""

from dataclasses import replace
from pathlib import Path

import click

from delegate import Options, load_delegate
from delegate.cli.framework import Result, delegate_options, subcommand, threads_of
from delegate.cli.graph_page import render_page
from delegate.cli.output import Block
from delegate.errors import InputError
from delegate.measuring import interpreters
from delegate.measuring.model_file import read_model
from delegate.measuring.structure import outline
from delegate.runtime.executors.profiling import repeat_timed

PROFILE_SECONDS = 0.5


@subcommand("model.tflite", "model.tflite --backend vulkan --profile --html model.html")
@click.argument("model")
@click.option("--profile", is_flag=True, help="Run it, and give the time of each layer.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Draw the graph here."
)
@delegate_options
def inspect(model: str, profile: bool, html: Path | None, options: Options) -> Result:
    """Shows MODEL's partitions, their memory, and each node left with its reason."""
    content = read_model(model)
    if html and html.exists() and html.samefile(model):
        raise InputError("--html would overwrite the model")
    options = replace(options, profiling=profile or options.profiling)
    with load_delegate(options) as gpu:
        interpreter = interpreters.load(content, threads_of(options), [gpu])
        if options.profiling:
            inputs = interpreters.seeded_inputs(interpreter.get_input_details())
            repeat_timed(lambda: interpreters.infer(interpreter, inputs), PROFILE_SECONDS)
        report = gpu.report
    ends = [
        f"{role}: {each['name']}, {each['dtype'].__name__} {each['shape_signature'].tolist()}"
        for role in ("input", "output")
        for each in getattr(interpreter, f"get_{role}_details")()
    ]
    if html:
        page = render_page(Path(model).name, ends, outline(content), report)
        html.write_text(page, encoding="utf-8")
    text: list[Block] = [*ends, str(report), f"device memory: {report.memory_bytes / 1e6:.1f} MB"]
    return Result({**report.to_dict(), "memory_bytes": report.memory_bytes}, text)
