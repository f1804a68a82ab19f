"""Compiles for a live device. A warm start never imports this, or the compiler's passes."""

import logging
from dataclasses import replace

from delegate.backends.base import KernelDevice
from delegate.compiler.compile import CompileOptions, compile
from delegate.compiler.emit import Emitter, ForeignEmitter, shared_emitter
from delegate.executable import Executable
from delegate.graph import Graph
from delegate.lowering.float16.policy import Precision
from delegate.runtime.executors.autotuning import autotune
from delegate.runtime.executors.base import Settings

log = logging.getLogger(__name__)


def emitter_of(device: KernelDevice) -> Emitter:
    platform, limits = device.target.platform, device.target.limits
    return shared_emitter(platform, limits) if platform else ForeignEmitter(device.compile)


def compile_for(
    graph: Graph, device: KernelDevice, settings: Settings, precision: Precision, zero_copy: bool
) -> Executable:
    log.info("compiling %d nodes for %s", len(graph.nodes), device.info)
    target, cache = device.target_for(settings.threads), settings.cache
    options = CompileOptions(
        precision,
        weight_store=cache.weights.keep,
        emitter=emitter_of(device),
        debugging=settings.debugging,
    )
    schedules = autotune(graph, target, options, device, cache) if settings.tuning else {}
    return compile(graph, target, replace(options, zero_copy=zero_copy, schedules=schedules))
