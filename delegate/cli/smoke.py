"""`delegate smoke`: does a model give the stock answer through the delegate, and how fast?"""

import contextlib
import os
import sys
from pathlib import Path

import click

from delegate import BackendUnavailableError, GpuBackend, GpuDelegateFactory, Options
from delegate.cli import interpreters
from delegate.cli.comparison import judge
from delegate.modelbuilder.mobilenet import build_mobilenet


@click.command()
@click.argument("models", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--backend",
    type=GpuBackend.parse,
    default="unset",
    metavar="NAME",
    help="unset (the default), auto, opencl, opengl or cpu.",
)
def smoke(models: tuple[Path, ...], backend: GpuBackend) -> None:
    """Runs MODELS with and without the delegate, and compares answers and times.

    With no model, it builds a MobileNet-shaped one. Exits with 1 if an answer differs, nothing
    is delegated, a model does not run, or the backend is missing.
    """
    results = []
    for path in models or [None]:
        click.echo(f"model: {path or 'built-in MobileNet with seeded weights'}")
        try:
            problem = _check(path.read_bytes() if path else build_mobilenet(), backend)
        except BackendUnavailableError as error:
            raise click.ClickException(str(error)) from error
        except (OSError, RuntimeError, ValueError) as error:
            problem = f"the model did not run: {error}"
        click.echo(f"result: {f'FAILED, {problem}' if problem else 'ok'}\n")
        results.append(problem)
    sys.exit(int(any(results)))


def _check(content: bytes, backend: GpuBackend) -> str | None:
    threads = os.cpu_count() or 1
    with GpuDelegateFactory(Options(backend=backend)).create() as gpu:
        stock = interpreters.load(content, threads)
        inputs = interpreters.seeded_inputs(stock)
        references = [interpreters.infer(stock, inputs)]
        with contextlib.suppress(RuntimeError):  # some custom ops exist only in XNNPACK
            built_in = interpreters.load(content, threads, xnnpack=False)
            references.append(interpreters.infer(built_in, inputs))
        subject = interpreters.load(content, threads, [gpu])
        verdict = judge(stock, interpreters.infer(subject, inputs), references)
        ours, theirs = (interpreters.median_milliseconds(each, inputs) for each in (subject, stock))
        report = gpu.report
    click.echo(report)
    click.echo(f"difference: {verdict.difference:.1e} (allowed {verdict.allowed:.1e})")
    click.echo(f"time: {ours:.2f} ms with the delegate, {theirs:.2f} ms without")
    if not report.partitions:
        return "no node was delegated"
    return None if verdict.passed else "the answer differs"
