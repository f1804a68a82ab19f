"""`delegate warm`: fills the cache ahead of time."""

import itertools
import logging
import time
from dataclasses import replace

import click

from delegate import InferencePreference, Options, load_delegate
from delegate.cli.framework import Result, delegate_options, subcommand, threads_of
from delegate.cli.output import Block
from delegate.cli.workload import workload_flags, workloads
from delegate.errors import InputError
from delegate.measuring import interpreters
from delegate.measuring.interpreters import read_model
from delegate.report import device_labels
from delegate.runtime.cache import Cache

log = logging.getLogger(__name__)


@subcommand("detector.tflite classifier.tflite", "*.tflite --cache-dir /var/cache/app")
@click.argument("models", nargs=-1, required=True)
@click.option("--cache-dir", type=click.Path(file_okay=False), help="As serialization_dir.")
@click.option("--tune/--no-tune", default=True, help="Also prepare for SUSTAINED_SPEED.")
@workload_flags
@delegate_options
def warm(
    models: tuple[str, ...],
    cache_dir: str | None,
    tune: bool,
    shapes: tuple[str, ...],
    signature: str | None,
    options: Options,
) -> Result:
    """Compiles and tunes MODELS into the cache, so that programs start at once.

    Run it as the user and on the kind of device that will run them, with the same options.
    Without --threads it prepares for one thread and for every core, and without --signature
    every signature.
    """
    options = replace(options, serialization_dir=cache_dir or options.serialization_dir)
    cache, contents = Cache(options), list(map(read_model, models))
    jobs = [workloads(content, signature, shapes) for content in contents]
    cache.write("writable", [b"yes"])
    if not cache.read("writable"):
        raise InputError(f"the cache in {cache.folder} is turned off, or cannot be written")
    preferences = [InferencePreference.FAST_SINGLE_ANSWER, InferencePreference.SUSTAINED_SPEED]
    counts = sorted({options.num_threads or 1, threads_of(options)})
    entries, text = [], list[Block]()
    for model, content, job in zip(models, contents, jobs, strict=True):
        start, devices = time.perf_counter(), list[str]()
        for preference, threads in itertools.product(preferences[: 1 + tune], counts):
            log.info("preparing %s", model)
            with load_delegate(replace(options, inference_preference=preference)) as gpu:
                interpreter = interpreters.parse(content, threads, [gpu])
                for workload in job:
                    # Partitions after a dynamic shape compile at their first call.
                    with workload.explained():
                        interpreters.infer(workload.allocate(interpreter), workload.seeded_inputs())
                devices += device_labels(gpu.report)
        device, seconds = ", ".join(dict.fromkeys(devices)), time.perf_counter() - start
        entries.append({"model": model, "device": device, "seconds": seconds})
        text.append(f"{model}: ready for {device} after {seconds:.1f} s")
    return Result(
        {"cache": str(cache.folder), "models": entries}, [*text, f"cache: {cache.folder}"]
    )
