"""`delegate bench`: benchmark_model's flags and summary lines."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import click

from delegate import Report, choose_backend, load_delegate
from delegate.cli.bench import runs
from delegate.cli.bench.flags import Flags, benchmark_flags
from delegate.cli.bench.inputs import make_inputs
from delegate.cli.framework import Exit, Result, subcommand
from delegate.cli.output import Block
from delegate.errors import InputError
from delegate.graph import Array
from delegate.measuring import interpreters
from delegate.measuring.model_file import read_model
from delegate.measuring.timing import Call

log = logging.getLogger(__name__)


@subcommand(
    "--graph=model.tflite --use_gpu=true --gpu_backend=cl --num_runs=10",
    "model.tflite --compare",
    "model.tflite --compare --external_delegate_path=libvx_delegate.so",
    ignore_unknown_options=True,
)
@click.argument("rest", nargs=-1, type=click.UNPROCESSED, metavar="[MODEL]")
@click.option("--compare", is_flag=True, help="Rank every device and the plain interpreter.")
@benchmark_flags
def bench(rest: tuple[str, ...], compare: bool, **given: Any) -> Result:
    """Times MODEL, with the flags and the output of TFLite's benchmark_model.

    As there, the delegate is used only with --use_gpu=true, and float16 is then allowed.
    """
    if unknown := [each for each in rest if each.startswith("-")]:
        log.warning("Unconsumed cmdline flags: %s", " ".join(unknown))
    flags = Flags(**given)
    models = {each for each in (*rest, flags.graph) if each and each not in unknown}
    if len(models) != 1:
        raise InputError(f"name one model, as MODEL or with --graph, and not {sorted(models)}")
    content = read_model(models.pop())
    return _compare(content, flags) if compare else _benchmark(content, flags)


def _inputs_of(interpreter: Any, flags: Flags) -> list[Array]:
    details = interpreter.get_input_details()
    names = [detail["name"] for detail in details]
    keys = names if len(set(names)) == len(names) else map(str, range(len(names)))
    return list(make_inputs(flags, dict(zip(keys, details, strict=True))).values())


def _compare(content: bytes, flags: Flags) -> Result:
    if flags.signature_to_run_for:
        raise InputError("--compare runs the model's main graph, and takes no signature")
    source = click.get_current_context().get_parameter_source("gpu_precision_loss_allowed")
    options = replace(flags.options, profiling=False)
    if source is click.core.ParameterSource.DEFAULT:  # like is compared with like
        options = replace(options, precision_loss_allowed=False)
    inputs, others = _inputs_of(interpreters.parse(content), flags), flags.external_delegates()
    ranking = choose_backend(content, options, inputs=inputs, other_delegates=others)
    rows = [
        {"label": x.label, "milliseconds": x.milliseconds, "problem": x.problem}
        | {
            "backend": x.options and str(x.options.backend),
            "device": x.options and x.options.device,
        }
        for x in ranking.contenders
    ]
    return Result({"ranking": rows, "advice": ranking.advice}, [str(ranking)])


def _prepare(content: bytes, flags: Flags, delegates: list[Any]) -> Call:
    threads, key = max(flags.num_threads, 1), flags.signature_to_run_for
    if key:
        interpreter = interpreters.load(content, threads, delegates, flags.use_xnnpack)
        if key not in (signatures := list(interpreter.get_signature_list())):
            raise InputError(f"the model has no signature {key!r}; it has {signatures}")
        runner = interpreter.get_signature_runner(key)
        named = make_inputs(flags, runner.get_input_details())
        return lambda: runner(**named)
    inputs = _inputs_of(interpreters.parse(content), flags)
    shapes = [value.shape for value in inputs]
    interpreter = interpreters.load(content, threads, delegates, flags.use_xnnpack, shapes)
    pairs = list(
        zip([each["index"] for each in interpreter.get_input_details()], inputs, strict=True)
    )

    def call() -> None:
        for index, value in pairs:  # the interpreter may reuse an input's memory
            interpreter.set_tensor(index, value)
        interpreter.invoke()

    return call


def _benchmark(content: bytes, flags: Flags) -> Result:
    interpreters.stock_module()  # importing it is no part of the session
    before, start = runs.peak_megabytes(), time.perf_counter()
    with ExitStack() as cleanup:
        gpu = cleanup.enter_context(load_delegate(flags.options)) if flags.use_gpu else None
        call = _prepare(
            content, flags, [*filter(None, [gpu]), *flags.external_delegates().values()]
        )
        init, init_memory = time.perf_counter() - start, runs.peak_megabytes() - before
        if flags.require_full_delegation and (gpu is None or gpu.report.left):
            problem = "Disallowed CPU fallback detected."
            return Result({"error": problem}, [problem], Exit.CHECK_FAILED)
        log.info("timing")
        warmup = runs.repeat(call, flags.warmup_runs, flags.warmup_min_secs, flags.max_secs)
        timed = runs.repeat(call, flags.num_runs, flags.min_secs, flags.max_secs)
        report = gpu and gpu.report
    warm, steady, peak = runs.statistics(warmup), runs.statistics(timed), runs.peak_megabytes()
    text: list[Block] = [*(_delegation(report) if report else ())]
    text += [
        f"The input model file size (MB): {len(content) / 1e6:g}",
        f"Initialized session in {init * 1e3:g}ms.",
        runs.summary(warm),
        runs.summary(steady),
        f"Inference timings in us: Init: {init * 1e6:.0f}, First inference: {warmup[0]}, "
        f"Warmup (avg): {warm['avg']:g}, Inference (avg): {steady['avg']:g}",
        "Memory footprint delta from the start of the tool (MB): "
        f"init={init_memory:g} overall={peak - before:g}",
    ]
    if flags.report_peak_memory_footprint:
        text.append(f"Overall peak memory footprint (MB) via periodic monitoring: {peak:g}")
    if report and flags.enable_op_profiling:
        text.append(str(report))
    memory = {"init": init_memory, "overall": peak - before, "peak": peak}
    data = {"init_us": init * 1e6, "warmup_us": warm, "inference_us": steady, "memory_mb": memory}
    return Result({**data, "report": report and report.to_dict()}, text)


def _delegation(report: Report) -> list[str]:
    main, start = report.subgraphs[0], "Explicitly applied GPU delegate, and the model graph will"
    if not main.partitions:
        outcome = "Though GPU delegate is explicitly applied, the model graph will not be executed"
        outcome += " by the delegate."
    elif main.left:
        count = len(main.partitions)
        outcome = f"{start} be partially executed by the delegate w/ {count} delegate kernels."
    else:
        outcome = f"{start} be completely executed by the delegate."
    return [f"Device: {report.device}{' (software)' * report.device.is_software}", outcome]
