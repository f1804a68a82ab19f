"""`delegate bench`: times a model with benchmark_model's flags, inputs and summary lines."""

import ctypes
import logging
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from delegate import GpuBackend, Options, Report, load_delegate
from delegate.cli.files.arrays import read_raw
from delegate.cli.framework import (
    Exit,
    Result,
    delegate_options,
    names_backend,
    parse_options,
    subcommand,
    threads_of,
    was_given,
)
from delegate.cli.output import Block
from delegate.cli.workload import Workload, one_workload, workload_flags
from delegate.errors import InputError
from delegate.graph import Array
from delegate.measuring import interpreters
from delegate.measuring.choice import each_device, rank
from delegate.measuring.comparison import Reference
from delegate.measuring.interpreters import Detail, read_model, seeded_inputs, stock_module
from delegate.measuring.timing import Call
from delegate.report import device_labels

SYNONYMS = {
    "backend": "gpu_backend",
    "threads": "num_threads",
    "fp16": "gpu_precision_loss_allowed",
    "signature": "signature_to_run_for",
}

log = logging.getLogger(__name__)
OFF = "The GPU delegate is off. Turn it on with --use_gpu=true or --backend auto."


def _flag(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Flags:
    """The flags of benchmark_model, and what they mean to us."""

    graph: str = _flag("", "The model.")
    num_threads: int = _flag(-1, "-1 leaves it to the interpreter.")
    num_runs: int = _flag(50, "The fewest timed runs.")
    min_secs: float = _flag(1.0, "The least time for them.")
    max_secs: float = _flag(150.0, "The most time, which wins.")
    warmup_runs: int = _flag(1, "The fewest runs before those.")
    warmup_min_secs: float = _flag(0.5, "The least time for them.")
    input_layer: str = _flag("", "Inputs' names: a,b")
    input_layer_shape: str = _flag("", "Their shapes: 1,30:1,10")
    input_layer_value_range: str = _flag("", "Ranges of their random values: a,1,2:b,0,9")
    input_layer_value_files: str = _flag("", "Raw files of their values: a:f,b:g")
    signature_to_run_for: str = _flag("", "Run this signature.")
    use_gpu: bool = _flag(False, "Use this delegate.")
    use_xnnpack: bool = _flag(True, "Use XNNPACK for the rest.")
    gpu_backend: str = _flag("", "cl, gl, or any other backend.")
    gpu_precision_loss_allowed: bool = _flag(True, "Allow float16.")
    gpu_experimental_enable_quant: bool = _flag(True, "Take quantized nodes.")
    gpu_inference_for_sustained_speed: bool = _flag(False, "Tune the kernels.")
    max_delegated_partitions: int = _flag(0, "0 sets no limit.")
    min_nodes_per_partition: int = _flag(0, "Leave smaller partitions.")
    delegate_serialize_dir: str = _flag("", "The cache's folder.")
    delegate_serialize_token: str = _flag("", "A label for its entries.")
    external_delegate_path: str = _flag("", "A vendor's delegate library.")
    external_delegate_options: str = _flag("", "Its options: key:value;key:value")
    require_full_delegation: bool = _flag(False, "Fail if a node is left.")
    enable_op_profiling: bool = _flag(False, "Print each delegated layer's time.")
    report_peak_memory_footprint: bool = _flag(False, "Print the peak memory.")

    @property
    def options(self) -> Options:
        return parse_options(
            {
                "backend": self.gpu_backend or None,
                "precision_loss_allowed": self.gpu_precision_loss_allowed,
                "quantized_models_allowed": self.gpu_experimental_enable_quant,
                "inference_preference": int(self.gpu_inference_for_sustained_speed),
                "max_delegated_partitions": max(self.max_delegated_partitions, 0) or None,
                "min_nodes_per_partition": self.min_nodes_per_partition,
                "serialization_dir": self.delegate_serialize_dir or None,
                "model_token": self.delegate_serialize_token or None,
                "num_threads": max(self.num_threads, 0) or None,
                "profiling": self.enable_op_profiling,
            }
        )

    def merged(self, own: Options, signature: str | None, compare: bool) -> tuple["Flags", Options]:
        """Merges these flags with those that every subcommand has, which made `own`."""
        for ours, synonym in SYNONYMS.items():
            if was_given(ours) and was_given(synonym):
                raise InputError(f"--{ours} and --{synonym} set the same thing; give only one")
        chooses = any(map(was_given, ("backend", "device", "fp16", "option")))
        # The default of float16 goes with --use_gpu alone, so that like is compared with like.
        keeps_default = was_given("gpu_precision_loss_allowed") or not (chooses or compare)
        flags = replace(
            self,
            use_gpu=self.use_gpu if was_given("use_gpu") else chooses,
            gpu_precision_loss_allowed=self.gpu_precision_loss_allowed and keeps_default,
            num_threads=own.num_threads or self.num_threads,
            signature_to_run_for=signature or self.signature_to_run_for,
        )
        is_default = own.backend is GpuBackend.AUTO and not names_backend()
        if is_default and (was_given("use_gpu") or was_given("gpu_backend")):
            own = replace(own, backend=GpuBackend.UNSET)  # AUTO goes with our own flags only
        defaults = vars(Options())
        changes = {key: value for key, value in vars(own).items() if value != defaults[key]}
        return flags, replace(flags.options, **changes)

    def external_delegates(self) -> dict[str, Any]:
        """The vendor's delegate by its path, if one is named."""
        if not (path := self.external_delegate_path):
            return {}
        pairs = [each.partition(":") for each in self.external_delegate_options.split(";") if each]
        if not all(separator for _, separator, _ in pairs):
            raise InputError("--external_delegate_options takes key:value;key:value")
        options = {key.strip(): value for key, _, value in pairs}
        try:
            ctypes.CDLL(path).tflite_plugin_create_delegate  # noqa: B018
            return {path: stock_module().load_delegate(path, options)}
        except (AttributeError, OSError, ValueError) as error:
            raise InputError(f"cannot load the external delegate: {error}") from None


def benchmark_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    for each in reversed(fields(Flags)):
        settings: dict[str, Any] = {"type": each.type, "help": each.metadata["help"]}
        if each.type is bool:
            settings |= {"is_flag": False, "flag_value": True}  # the value may be left out
        shown = each.default not in ("", False)
        flag = click.option(f"--{each.name}", default=each.default, show_default=shown, **settings)
        function = flag(function)
    return function


@subcommand(
    "--graph=model.tflite --use_gpu=true --gpu_backend=cl --num_runs=10",
    "model.tflite --backend cpu --threads 2 --shape 1,1280",
    "model.tflite --compare",
    "model.tflite --compare --external_delegate_path=libvx_delegate.so",
    ignore_unknown_options=True,
)
@click.argument("rest", nargs=-1, type=click.UNPROCESSED, metavar="[MODEL]")
@click.option("--compare", is_flag=True, help="Rank every device and the plain interpreter.")
@workload_flags
@delegate_options
@benchmark_flags
def bench(
    rest: tuple[str, ...],
    compare: bool,
    shapes: tuple[str, ...],
    signature: str | None,
    options: Options,
    **given: Any,
) -> Result:
    """Times MODEL, with the flags and the output of TFLite's benchmark_model.

    As there, the delegate is used only with --use_gpu=true, and float16 is then allowed. Or else
    --backend turns it on, in float32 unless --fp16 is given. It uses one thread by default.
    """
    if unknown := [each for each in rest if each.startswith("-")]:
        log.warning("Unconsumed cmdline flags: %s", " ".join(unknown))
    flags, options = Flags(**given).merged(options, signature, compare)
    models = {each for each in (*rest, flags.graph) if each and each not in unknown}
    if len(models) != 1:
        raise InputError(f"name one model, as MODEL or with --graph, and not {sorted(models)}")
    workload = one_workload(read_model(models.pop()), flags.signature_to_run_for, shapes)
    inputs = make_inputs(flags, workload.inputs)
    with workload.explained(inputs if flags.input_layer else None):
        return (_compare if compare else _benchmark)(workload, inputs, flags, options)


def _compare(workload: Workload, inputs: list[Array], flags: Flags, options: Options) -> Result:
    threads = threads_of(options)
    reference = Reference(workload.content, threads, inputs, workload.signature)
    devices = list(each_device(replace(options, profiling=False, num_threads=threads)))
    if was_given("backend") and options.forces_backend:
        load_delegate(options).close()  # it says why, if the backend is not available
        devices = [(label, each) for label, each in devices if each.backend == options.backend]
    ranking = rank(reference, [*devices, *flags.external_delegates().items()])
    rows = [
        {"label": x.label, "milliseconds": x.milliseconds, "problem": x.problem}
        | {
            "backend": x.options and str(x.options.backend),
            "device": x.options and x.options.device,
        }
        for x in ranking.contenders
    ]
    return Result({"ranking": rows, "advice": ranking.advice}, [str(ranking)])


def _prepare(workload: Workload, inputs: list[Array], flags: Flags, delegates: list[Any]) -> Call:
    threads, shapes = max(flags.num_threads, 1), [value.shape for value in inputs]
    interpreter = interpreters.load(
        workload.content, threads, delegates, flags.use_xnnpack, shapes, workload.signature
    )
    pairs = list(
        zip([each["index"] for each in interpreter.get_input_details()], inputs, strict=True)
    )

    def call() -> None:
        for index, value in pairs:  # the interpreter may reuse an input's memory
            interpreter.set_tensor(index, value)
        interpreter.invoke()

    return call


def _benchmark(workload: Workload, inputs: list[Array], flags: Flags, options: Options) -> Result:
    interpreters.stock_module()  # importing it is no part of the session
    before, start = _peak_megabytes(), time.perf_counter()
    with ExitStack() as cleanup:
        gpu = cleanup.enter_context(load_delegate(options)) if flags.use_gpu else None
        delegates = [*filter(None, [gpu]), *flags.external_delegates().values()]
        call = _prepare(workload, inputs, flags, delegates)
        init, init_memory = time.perf_counter() - start, _peak_megabytes() - before
        if flags.require_full_delegation and (gpu is None or gpu.report.left):
            problem = "Disallowed CPU fallback detected."
            return Result({"error": problem}, [problem], Exit.CHECK_FAILED)
        log.info("timing")
        warmup = _repeat(call, flags.warmup_runs, flags.warmup_min_secs, flags.max_secs)
        timed = _repeat(call, flags.num_runs, flags.min_secs, flags.max_secs)
        report = gpu and gpu.report
    warm, steady, peak = _statistics(warmup), _statistics(timed), _peak_megabytes()
    text: list[Block] = [*(_delegation(report, workload.subgraph) if report else [OFF])]
    text += [
        f"The input model file size (MB): {len(workload.content) / 1e6:g}",
        f"Initialized session in {init * 1e3:g}ms.",
        _summary(warm),
        _summary(steady),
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


def _delegation(report: Report, subgraph: int) -> list[str]:
    main = report.subgraphs[subgraph]
    start = "Explicitly applied GPU delegate, and the model graph will"
    if not main.partitions:
        outcome = "Though GPU delegate is explicitly applied, the model graph will not be executed"
        outcome += " by the delegate."
    elif main.left:
        count = len(main.partitions)
        outcome = f"{start} be partially executed by the delegate w/ {count} delegate kernels."
    else:
        outcome = f"{start} be completely executed by the delegate."
    return [f"Device: {', '.join(device_labels(report))}", outcome]


def make_inputs(flags: Flags, inputs_details: Sequence[Detail]) -> list[Array]:
    """Makes the inputs that benchmark_model's input_layer flags describe."""
    keys = [detail["name"] for detail in inputs_details]
    keys = keys if len(set(keys)) == len(keys) else list(map(str, range(len(keys))))
    details = dict(zip(keys, inputs_details, strict=True))

    def known(name: str) -> str:
        if name not in details:
            raise InputError(f"the model has no input {name!r}; it has {list(details)}")
        return name

    names = [known(name.strip()) for name in flags.input_layer.split(",") if name]
    shapes = [each for each in flags.input_layer_shape.split(":") if each]
    if len(names) != len(shapes):
        raise InputError(f"{len(names)} names in --input_layer have {len(shapes)} shapes")
    for name, shape in zip(names, shapes, strict=True):
        if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", shape):
            raise InputError(f"--input_layer_shape takes sizes with commas, not {shape!r}")
        details[name] = {**details[name], "shape": np.array(list(map(int, shape.split(","))))}
    inputs = dict(zip(details, seeded_inputs(list(details.values())), strict=True))

    # A name may hold a colon, as in "input:0".
    ranges = re.findall(r":?([^,]+),(-?\d+),(-?\d+)(?=:|$)", flags.input_layer_value_range)
    if ":".join(map(",".join, ranges)) != flags.input_layer_value_range:
        raise InputError("--input_layer_value_range takes name,low,high:name,low,high")
    for name, low, high in ranges:
        like, random = inputs[known(name)], np.random.default_rng(0)
        values = random.uniform(int(low), int(high) + (like.dtype.kind != "f"), like.shape)
        inputs[name] = np.asarray(values if like.dtype.kind == "f" else values // 1, like.dtype)

    for entry in filter(None, flags.input_layer_value_files.split(",")):
        name, _, path = entry.rpartition(":")
        name = known(name.replace("::", ":"))  # benchmark_model's way to write a colon
        inputs[name] = read_raw(Path(path), details[name])
    return list(inputs.values())


def _repeat(call: Callable[[], object], runs: int, seconds: float, most: float) -> list[int]:
    """Repeats a call as benchmark_model does, and gives each one's microseconds.

    Both minimums are met, unless the time runs out.
    """
    times: list[int] = []
    begun = time.perf_counter()
    while not times or (
        (elapsed := time.perf_counter() - begun) < most and (len(times) < runs or elapsed < seconds)
    ):
        start = time.perf_counter_ns()
        call()
        times.append((time.perf_counter_ns() - start) // 1000)
    return times


def _statistics(times: list[int]) -> dict[str, float]:
    low, median, high = (int(each) for each in np.percentile(times, (5, 50, 95), method="higher"))
    ends = {"first": times[0], "curr": times[-1], "min": min(times), "max": max(times)}
    spread = {"avg": float(np.mean(times)), "std": int(np.std(times))}
    return {"count": len(times), **ends, **spread, "p5": low, "median": median, "p95": high}


def _summary(figures: dict[str, float]) -> str:
    keys = ["count", "curr", "p5", "median", "p95"] if figures["count"] == 1 else figures
    return " ".join(f"{key}={figures[key]:{'g' if key == 'avg' else 'd'}}" for key in keys)


def _peak_megabytes() -> float:
    if sys.platform == "win32":
        return float("nan")
    import resource

    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
