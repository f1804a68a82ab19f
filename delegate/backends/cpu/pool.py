"""Native helper threads, which all programs share. They never enter Python, and never end."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, PYFUNCTYPE, addressof, c_int, c_int64, c_long, c_void_p, sizeof
from functools import cache

from delegate.backends.cpu.host import MachineCode, load_for_ever
from delegate.backends.cpu.structs import function_address
from delegate.codegen.native.abi import Call, Pool, PoolList, Worker
from delegate.errors import DeviceError
from delegate.executable.weights import Blob
from delegate.process import forking
from delegate.process.cores import big_cores, core_count
from delegate.process.memory import aligned_bytes, immortal


@contextmanager
def _on_big_cores(workers: int) -> Iterator[None]:
    """Keeps threads that start inside off the little cores, if they are few enough.

    A helper sleeps often, so Linux would take it for light work. Android can give a new thread its
    cores only by inheritance, so the calling thread has them for that moment.
    """
    big = big_cores()
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else big
    if big == allowed or workers > len(big):
        yield
        return
    os.sched_setaffinity(0, big)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _start_pool(library: MachineCode, workers: int) -> int:
    """Starts a pool's threads through Python's C functions, which every system has."""
    python = ctypes.pythonapi
    allocate = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", python))
    acquire = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", python))
    start = PYFUNCTYPE(c_long, c_void_p, c_void_p)(("PyThread_start_new_thread", python))
    posix = os.name == "posix"
    give_way = ctypes.CDLL(None).sched_yield if posix else ctypes.CDLL("kernel32").SwitchToThread
    memory = immortal(aligned_bytes(sizeof(Pool) + workers * sizeof(Worker)))
    pool = Pool.from_address(memory.ctypes.data)
    pool.workers, pool.give_way = workers, function_address(give_way)
    pool.acquire, pool.release = map(function_address, (acquire, python.PyThread_release_lock))
    for number in range(1, workers):
        helper = Worker.from_address(addressof(pool) + sizeof(Pool) + number * sizeof(Worker))
        helper.lock, helper.pool, helper.number = allocate(), addressof(pool), number
        acquire(helper.lock, 1)
        with _on_big_cores(workers):
            if start(library.address_of("help"), addressof(helper)) == -1:
                raise DeviceError("the system refused to start a thread")
    return addressof(pool)


class Pools:
    """The pools of one size. Calls made at the same time each take one, while cores last."""

    def __init__(self, library: MachineCode, workers: int) -> None:
        self.library = library
        self.workers, self._starting = workers, forking.renewed_lock()
        self.run_call = library.address_of("run_call")
        self._run_call = CFUNCTYPE(c_int64, c_void_p)(self.run_call)
        most = max(core_count() // workers, 1)
        memory = immortal(aligned_bytes(sizeof(PoolList) + most * sizeof(c_int64)))
        self.address = memory.ctypes.data
        self._list = PoolList.from_address(self.address)
        self._list.most = most
        self._pools = (c_int64 * most).from_address(self.address + sizeof(PoolList))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def run(self, call: Call) -> bool:
        """Runs a call, and returns whether an error flag stopped it."""
        if call.pools:
            self.keep_one_idle()
        return bool(self._run_call(addressof(call)))

    def keep_one_idle(self) -> None:
        with self._starting:
            count = self._list.started
            busy = all(Pool.from_address(pool).taken for pool in self._pools[:count])
            if busy and count < self._list.most:
                self._pools[count] = _start_pool(self.library, self.workers)
                self._list.started = count + 1

    def _forget(self) -> None:
        self._list.started = 0


_libraries: dict[bool, MachineCode] = {}  # by whether it is loaded for its resizing functions
_pools = cache(Pools)


def _first_library(runtime_library: Blob, for_resizing: bool) -> MachineCode:
    if for_resizing not in _libraries:
        _libraries.setdefault(for_resizing, load_for_ever(runtime_library))
    return _libraries[for_resizing]


def pools_of(runtime_library: Blob, workers: int) -> Pools:
    """The process's pools of that size. The first executable's runtime library serves them all."""
    return _pools(_first_library(runtime_library, for_resizing=False), workers)


def resizing_library(runtime_library: Blob) -> MachineCode:
    """The first resizable executable's runtime library, which resizes for them all."""
    return _first_library(runtime_library, for_resizing=True)
