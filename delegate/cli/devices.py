"""`delegate devices` and `delegate probe`: list this machine's devices, and time them."""

import logging
import math
from typing import Any

import click

from delegate import (
    BackendUnavailableError,
    GpuBackend,
    KernelClass,
    KernelPanel,
    get_backend,
    list_backends,
)
from delegate.cli.framework import Result, parse_options, subcommand
from delegate.cli.output import table
from delegate.probe.runner import probe_backends
from delegate.report import as_plain_data

log = logging.getLogger(__name__)


@subcommand("", "--json")
def devices() -> Result:
    """Lists every backend and device, and what a missing backend needs."""
    entries: list[dict[str, Any]] = []
    rows, missing = [], []
    for backend in list_backends():
        found, reason = [], None
        try:
            found = backend.devices()
        except BackendUnavailableError as error:
            reason = str(error)
            missing.append(f"{backend.name} is not available: {reason}")
        for number, info in enumerate(found):
            note = "software" if info.is_software else "slower than the processor"
            is_slow_gpu = info.is_slow and backend.name is not GpuBackend.CPU
            kind = f"{info.kind} ({note})" if is_slow_gpu else info.kind
            rows.append((backend.name, number, info.name, kind, info.driver))
        described = list(map(as_plain_data, found))
        entry = {"backend": str(backend.name), "available": bool(found), "reason": reason}
        entries.append({**entry, "devices": described})
    listing = table(("backend", "device", "name", "kind", "driver"), rows, range(1, 2))
    return Result({"backends": entries}, [listing, *[""] * bool(missing), *missing])


@subcommand("--quick", "--backend vulkan --class Fft")
@click.option("--quick", is_flag=True, help="Use smaller problems.")
@click.option("--backend", "names", multiple=True, metavar="NAME", help="Probe only these.")
@click.option(
    "--class",
    "classes",
    multiple=True,
    type=click.Choice([each.value for each in KernelClass], case_sensitive=False),
    help="Run only these.",
)
def probe(quick: bool, names: tuple[str, ...], classes: tuple[str, ...]) -> Result:
    """Times eight classes of kernel on each device, after checking their answers."""
    named = [get_backend(parse_options({"backend": name}).backend) for name in names]
    for backend in named:
        backend.devices()  # raises with the cause
    panel, results = KernelPanel.quick() if quick else KernelPanel.default(), []
    for kernel_class in list(map(KernelClass, classes)) or KernelClass:
        log.info("probing %s", kernel_class)
        found = probe_backends(named or list_backends(), kernel_class, panel)
        results += [(kernel_class, row) for row in found]
    rows = [
        (
            *(kernel_class, row.backend, row.label, row.kind),
            *(f"{row.milliseconds:.3f}", f"{row.gflops:.2f}"),
            f"{row.upload_gbps:.1f}" if math.isfinite(row.upload_gbps) else "-",
            f"{row.rel_score:.3f}",
        )
        for kernel_class, row in results
    ]
    headings = "class", "backend", "device", "kind", "ms", "GFLOPS", "upload GB/s", "score"
    data = [{"class": str(kernel_class), **as_plain_data(row)} for kernel_class, row in results]
    return Result(
        {"panel": as_plain_data(panel), "rows": data}, [table(headings, rows, range(4, 8))]
    )
