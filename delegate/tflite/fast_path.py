"""The native fast path: the interpreter calls a compiled partition with no callback and no GIL.

A delegate node starts with Python's `prepare` and `invoke`. Once the fast path opens, native ones
take their place, and pass to them whatever they cannot deal with.
"""

import ctypes
import os
import time
import weakref
from collections.abc import Callable, Sequence
from ctypes import addressof, c_uint64
from functools import cache
from typing import Any

from delegate.backends.base import SPARE_PAGE, NativeCall
from delegate.codegen.native.abi import FastPathState, FixedRoute, TensorLink
from delegate.codegen.native.resizing.abi import PortLink, Resizer, ResizingRoute
from delegate.process.memory import MALLOC
from delegate.tflite import capi

POLL_SECONDS = 0.0005


class NativeFastPath:
    def __init__(self, registration: capi.Registration, offset: int) -> None:
        """Starts closed. The interpreter's copy of the registration is `offset` after the node."""
        self._offset = offset
        self._state = FastPathState(prepare=registration.prepare, invoke=registration.invoke)
        self.address = addressof(self._state)
        self._memory: object = None
        self._entries: Any = None
        _fast_paths.add(self)

    def open(self, call: NativeCall, links: Sequence[TensorLink], memory: object) -> None:
        """Sends later calls to the native call. The links' addresses point into `memory`."""
        array = (TensorLink * len(links))(*links)
        route = FixedRoute(call.function, call.argument, addressof(array), len(links))
        self.close()
        self._entries = entries = _entries(call.find_in_library)
        self._take(route, entries.of("prepare_fixed", "invoke_fixed"), (call, array, memory))

    def open_resizing(
        self, call: NativeCall, inputs: Sequence[PortLink], outputs: Sequence[PortLink]
    ) -> None:
        """Sends later calls, and resizes too, to a native call that takes many shapes."""
        route = ResizingRoute(call.argument, malloc=MALLOC, spare=SPARE_PAGE)
        arrays = [(PortLink * len(links))(*links) for links in (inputs, outputs)]
        route.inputs, route.outputs = map(addressof, arrays)
        route.input_count, route.output_count = map(len, arrays)
        self.close()
        self._entries = entries = _entries(call.find_in_library)
        resizer = Resizer.from_address(call.argument)
        (resizer.deliver,), resizer.receiver = entries.of("link_late_outputs"), addressof(route)
        self._take(route, entries.of("prepare_resizing", "invoke_resizing"), (call, arrays))

    def _take(self, route: ctypes.Structure, functions: Sequence[int], memory: object) -> None:
        state, self._memory = self._state, (route, memory)
        state.try_prepare, state.try_invoke = functions
        state.route, state.is_open = addressof(route), True

    def close(self) -> None:
        if self._memory is None:
            return
        while self._entries.close(self.address):
            time.sleep(POLL_SECONDS)
        self._memory = None

    def install(self, node: int) -> None:
        if (state := self._state).is_open:
            own = capi.Registration.from_address(node + self._offset)
            if (own.prepare, own.invoke) == (state.prepare, state.invoke):
                own.prepare, own.invoke = self._entries.prepare, self._entries.invoke

    def forget_callers(self) -> None:
        self._state.inside = False


def _after_fork() -> None:
    for fast_path in _fast_paths:
        fast_path.forget_callers()


_fast_paths: weakref.WeakSet[NativeFastPath] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Entries:
    """The fast path's functions in a loaded runtime library."""

    def __init__(self, find: Callable[[str], int]) -> None:
        self.prepare, self.invoke = find("fast_path_prepare"), find("fast_path_invoke")
        self.close = ctypes.PYFUNCTYPE(c_uint64, c_uint64)(find("fast_path_close"))
        self._find = cache(find)

    def of(self, *names: str) -> list[int]:
        return list(map(self._find, names))


_entries = cache(_Entries)
