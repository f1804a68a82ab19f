"""A GPU delegate for TensorFlow Lite. The names here are the public API; modules are internal."""

import logging

from delegate.compatibility import CompatibilityList
from delegate.errors import BackendUnavailableError
from delegate.factory import GpuDelegate, GpuDelegateFactory, load_delegate
from delegate.gpu_backend import GpuBackend
from delegate.options import InferencePreference, Options
from delegate.report import Report

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailableError",
    "CompatibilityList",
    "GpuBackend",
    "GpuDelegate",
    "GpuDelegateFactory",
    "InferencePreference",
    "Options",
    "Report",
    "load_delegate",
]

# Without a handler, logging would print warnings for a program that never asked for them.
logging.getLogger(__name__).addHandler(logging.NullHandler())
