"""Copies results out of mapped memory, which on some GPUs the processor does not cache.

wgpu reads back through memory that is both cached and coherent, and takes write-combined memory
where the driver has no such type. An ordinary load from that goes to DRAM every time, while x86's
streaming load fetches a whole cache line at once.
"""

import ctypes
import logging
from collections.abc import Callable
from functools import cache

import numpy as np

from delegate.graph import Array
from delegate.process import interrupts

log = logging.getLogger(__name__)

Copy = Callable[[Array, Array], None]  # to the first array of bytes, from the second

LINE_BYTES = 64
# Streaming loads are weakly ordered, so the fence keeps them after the wait for the GPU.
COPY_LINES = """
define void @copy_lines(ptr %to, ptr %from, i64 %count) nounwind {
entry:
  call void @llvm.x86.sse2.mfence()
  br label %loop
loop:
  %line = phi i64 [0, %entry], [%next, %loop]
  %source = getelementptr <8 x i64>, ptr %from, i64 %line
  %sink = getelementptr <8 x i64>, ptr %to, i64 %line
  %bytes = load <8 x i64>, ptr %source, align 64, !nontemporal !{i32 1}
  store <8 x i64> %bytes, ptr %sink, align 1
  %next = add i64 %line, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}
declare void @llvm.x86.sse2.mfence()
"""


def copier(uncached: bool) -> Copy:
    """The fastest function that this process has for reading mapped memory."""
    return (_streaming_copy() if uncached else None) or np.copyto


@cache
def _streaming_copy() -> Copy | None:
    try:
        host = interrupts.import_late("delegate.backends.cpu.host")
        toolchain = host.toolchain()
    except (ImportError, OSError) as error:
        interrupts.reraise(error)
        log.info("no streaming loads: %s", error)
        return None
    if not (processor := host.host_processor()).has("sse4.1"):
        return None
    code = host.load_for_ever(toolchain.compile_module(processor, COPY_LINES))
    address = code.address_of("copy_lines")
    copy_lines = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(address)

    def copy(sink: Array, source: Array) -> None:
        start = min(-source.ctypes.data % LINE_BYTES, source.size)
        lines = (source.size - start) // LINE_BYTES
        end = start + lines * LINE_BYTES
        sink[:start], sink[end:] = source[:start], source[end:]
        if lines:
            copy_lines(sink.ctypes.data + start, source.ctypes.data + start, lines)

    return copy
