"""Times eight classes of kernel on each device."""

from delegate.backends.probing import KernelClass, KernelPanel, ProbeRow
from delegate.backends.registry import install_probe
from delegate.probe.runner import probe_backend, probe_backends

__all__ = ["KernelClass", "KernelPanel", "ProbeRow", "probe_backends"]

install_probe(probe_backend)
