"""The optional arithmetic of an OpenCL GPU. Drivers differ, so each kind is tried before use."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.backends.opencl.driver import cl
from delegate.codegen.render.opencl import DOT_PRODUCTS, HALVES
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.report import DeviceInfo
from delegate.targets.gpu import target_of
from delegate.targets.target import GpuApi, IntegerProducts, Limits, Target

log = logging.getLogger(__name__)

KHRONOS_DOT = "cl_khr_integer_dot_product"
ARM_DOT = "cl_arm_integer_dot_product_int8"
DOT_EXTENSIONS = {KHRONOS_DOT, ARM_DOT}
WORDS = np.array([0x807F01FF, 0x80FF7F80, 0x3C00C200, 0x44003800], np.uint32)
TRIAL = "__kernel void trial(__global int* x) {{ {} }}"
DOT_TRIAL = "x[2] = DOT4_S8(7, x[0], x[1]); x[3] = DOT4_U8(7, x[0], x[1]);"
HALF_TRIAL = "x[0] = as_int(as_half2(x[2]) * as_half2(x[3]) + as_half2(x[2]));"


def listed_target(info: DeviceInfo, limits: Limits, extensions: str) -> Target:
    """The target that a device would have, if all the extensions that it lists worked."""
    names = set(extensions.split())
    products = IntegerProducts.SDOT if names & DOT_EXTENSIONS else IntegerProducts.PLAIN
    offered = replace(limits, integer_products=products, half_arithmetic="cl_khr_fp16" in names)
    return target_of(info, GpuApi(GpuBackend.OPENCL), offered)


def build_options(source: str, version: str, extensions: str) -> list[str]:
    """The compiler's options that choose whichever dot product the device lists."""
    names = extensions.split() if DOT_PRODUCTS in source else []
    if ARM_DOT in names:
        return ["-DARM_DOT"]
    if KHRONOS_DOT in names:
        # The default language is OpenCL C 1.2, in which clang does not declare them.
        return ["-DKHRONOS_DOT", *["-cl-std=CL3.0"] * version.startswith("OpenCL 3")]
    return []


def confirmed(limits: Limits, context: Any, build: Callable[[str], Any]) -> Limits:
    """The limits, less any operation that does not build or that gives a wrong answer."""

    def answers(prelude: str, body: str, wanted: Array) -> bool:
        got = WORDS.copy()
        try:
            queue = cl.CommandQueue(context)
            buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, got.nbytes)
            kernel = cl.Kernel(build(prelude + TRIAL.format(body)), "trial")
            kernel.set_arg(0, buffer)
            cl.enqueue_copy(queue, buffer, got)
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
            cl.enqueue_copy(queue, got, buffer)
        except cl.Error as error:
            log.info("the driver refuses %s: %s", body, str(error))
            return False
        return bool((got == wanted).all())

    if limits.integer_products is not IntegerProducts.PLAIN:
        factors = (WORDS[:2].view(each).reshape(2, 4).astype(int) for each in (np.int8, np.uint8))
        sums = np.array([7 + a @ b for a, b in factors]).astype(np.uint32)
        if not answers(DOT_PRODUCTS, DOT_TRIAL, np.concatenate([WORDS[:2], sums])):
            limits = replace(limits, integer_products=IntegerProducts.PLAIN)
    if limits.half_arithmetic:
        a, b = WORDS[2:].view(np.float16).reshape(2, 2)
        wanted = np.concatenate([(a * b + a).view(np.uint32), WORDS[1:]])
        limits = replace(limits, half_arithmetic=answers(HALVES, HALF_TRIAL, wanted))
    return limits
