"""Times one model on one device beside its peers, in a process of its own."""

import multiprocessing
import time
from collections.abc import Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from delegate import Options
from delegate.graph import Array
from delegate.measuring import interpreters
from delegate.measuring.comparison import Reference
from delegate.measuring.interpreters import read_model
from delegate.measuring.timing import call_of, time_in_turns
from delegate.measuring.trial import Trial

OURS, XNNPACK, LITERT_GPU = "delegate", "XNNPACK", "LiteRT GPU"

Record = dict[str, Any]


def model_files(paths: Sequence[Path]) -> list[Path]:
    return [
        x for path in paths for x in (sorted(path.glob("*.tflite")) if path.is_dir() else [path])
    ]


def measure(path: Path, options: Options, litert_gpu: bool, seconds: float, limit: float) -> Record:
    """`seconds` is for timing each side. A crash or the time limit keeps what was found before."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(theirs, path, options, litert_gpu, seconds))
    child.start()
    theirs.close()
    record: Record = {"model": path.name, "backend": str(options.backend), "sides": {}}
    deadline, ending = time.monotonic() + limit, f"it did not finish in {limit:.0f} s"
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (update := ours.recv()) is None:
                return record
            record |= update
    except EOFError:
        ending = "it crashed"
    finally:
        child.kill()
        child.join()
    return record | {"peer_problem" if record["sides"] else "problem": ending}


def _child(
    pipe: Connection, path: Path, options: Options, litert_gpu: bool, seconds: float
) -> None:
    try:
        reference = Reference(read_model(path), options.num_threads or 1)
        start = time.perf_counter()
        trial = Trial(reference, options)
        first, verdict, report = time.perf_counter() - start, trial.verdict(), trial.report
    except (RuntimeError, ValueError) as error:
        pipe.send({"problem": str(error)})
        return pipe.send(None)
    kind = "8-bit" if reference.is_quantized else "float"
    problem = verdict.problem if report.partitions else "no node was delegated"
    pipe.send({"kind": kind, "problem": problem, "first_answer_s": first, "left": len(report.left)})
    pipe.send({"device": report.to_dict()["device"], "memory_bytes": report.memory_bytes})
    calls = {OURS: trial.call, XNNPACK: call_of(reference.stock, reference.inputs)}
    errors = {OURS: verdict.difference, XNNPACK: 0.0}

    def send_times() -> None:
        times = zip(calls, time_in_turns(list(calls.values()), seconds), strict=True)
        pipe.send({"sides": {name: {**asdict(x), "error": errors[name]} for name, x in times}})

    send_times()
    if litert_gpu:  # last, as it may take the process down
        try:
            calls[LITERT_GPU] = peer = _litert_gpu(path, reference, options.precision_loss_allowed)
            errors[LITERT_GPU] = reference.compare(peer()).difference
            send_times()
        except Exception as error:
            pipe.send({"peer_problem": str(error)})
    pipe.send(None)


def _litert_gpu(path: Path, reference: Reference, float16: bool) -> Any:
    from ai_edge_litert import compiled_model as litert

    accelerators = litert.HardwareAccelerator
    options = litert.Options(
        hardware_accelerators=accelerators.GPU | accelerators.CPU,
        gpu_options=litert.GpuOptions(enforce_f32=not float16),
    )
    model = litert.CompiledModel.from_file(str(path), options=options)
    given, made = model.create_input_buffers(0), model.create_output_buffers(0)
    answers = interpreters.infer(reference.stock, reference.inputs)

    def call() -> list[Array]:
        for buffer, value in zip(given, reference.inputs, strict=True):
            buffer.write(value)
        model.run_by_index(0, given, made)
        pairs = zip(made, answers, strict=True)
        return [buffer.read(x.size, x.dtype.type).reshape(x.shape) for buffer, x in pairs]

    return call
