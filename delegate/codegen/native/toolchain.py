"""LLVM, through llvmlite: compiles code for any processor, and loads code for this one."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, string_at
from typing import Any

import llvmlite.binding as llvm

from delegate.errors import DeviceError
from delegate.process import forking, interrupts
from delegate.process.cores import core_count
from delegate.targets.target import (
    Processor,
)

OLDEST_LLVM = 20  # llvmlite 0.45
# On x86 a call into the maths library needs an entry in a writable table, for which llvmlite's
# memory manager reserves no room, and then aborts. With any variable it reserves a page.
ROOM_FOR_IMPORTS = "\n@room_for_imports = global i8 1"
# LLVM's scheduling models of these cores leave out some loads' second results, and llvmlite's
# build aborts on that. Each stand-in is a similar core with no feature that the real one lacks.
SCHEDULED_AS = {"oryon-1": "cortex-x1", "ampere1b": "ampere1"}

if llvm.llvm_version_info[0] < OLDEST_LLVM:
    raise ImportError("llvmlite is older than 0.45")
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
COMPILER = "LLVM " + ".".join(map(str, llvm.llvm_version_info))

PARALLEL_COMPILES = min(core_count(), 8)
_emitting = itertools.cycle([forking.awaited_lock() for _ in range(PARALLEL_COMPILES)])
_in_llvm = forking.awaited_lock()  # llvmlite holds a lock of its own during every call


@contextmanager
def _closing(thing: Any) -> Iterator[Any]:
    try:
        yield thing
    finally:
        with _in_llvm:
            thing.close()


def _emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """Does what `machine.emit_object` does, but without llvmlite's one lock for all compiles.

    LLVM itself needs no lock for a module that has a context and a machine of its own.
    """
    library, message = llvm.ffi.lib, c_char_p()
    emit = library.LLVMPY_TargetMachineEmitToMemory
    buffer = getattr(emit, "_cfn", emit)(machine, module, True, byref(message))
    if not buffer:
        raise RuntimeError(message.value)
    with _in_llvm:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        object_file = string_at(start, size)
        library.LLVMPY_DisposeMemoryBuffer(buffer)
    return object_file


class EngineCode:
    """Code that LLVM has loaded, which stays in memory until it is closed."""

    def __init__(self, engine: llvm.ExecutionEngine) -> None:
        self._engine = engine

    def address_of(self, function: str) -> int:
        with _in_llvm:
            return self._engine.get_function_address(function)

    def close(self) -> None:
        with _in_llvm:
            self._engine.close()


def describe_host() -> tuple[str, str, dict[str, bool]]:
    """This machine's triple, the name of its core, and the features that LLVM finds."""
    features: dict[str, bool] = {}
    with _in_llvm:
        with interrupts.suppress(RuntimeError):  # on some systems LLVM knows only the name
            features |= llvm.get_host_cpu_features()
        return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def machine_for(processor: Processor) -> llvm.TargetMachine:
    if processor.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    name = SCHEDULED_AS.get(processor.name, processor.name)
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        name, processor.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def compile_module(processor: Processor, source: str) -> bytes:
    """Compiles LLVM IR to an object file. It needs no optimising: see render/llvm_blocks.py."""
    try:
        with next(_emitting), ExitStack() as owned:
            with _in_llvm:
                # A context keeps every constant that it has seen, so none is used twice.
                context = owned.enter_context(_closing(llvm.create_context()))
                parsed = llvm.parse_assembly(source + ROOM_FOR_IMPORTS, context)
                module = owned.enter_context(_closing(parsed))
                machine = owned.enter_context(_closing(machine_for(processor)))
                module.triple, module.data_layout = processor.triple, str(machine.target_data)
                module.verify()  # LLVM would abort the process on what this rejects
            return _emit_object(machine, module)
    except RuntimeError as error:
        raise DeviceError(f"LLVM rejected a kernel: {error}") from error


def load_objects(host: Processor, *object_files: bytes) -> EngineCode:
    """Links object files into this process."""
    # Code reaches its constants by 32-bit offsets. LLVM's own memory manager may map them
    # further apart than that and then aborts, where llvmlite's reserves one block for both.
    with _in_llvm:
        empty = llvm.parse_assembly("")
        engine = llvm.create_mcjit_compiler(empty, machine_for(host), use_lmm=True)
        for each in object_files:
            engine.add_object_file(llvm.ObjectFileRef.from_data(each))
        engine.finalize_object()
    return EngineCode(engine)
