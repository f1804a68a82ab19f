"""A kind of processor: what it can do, and compiling and loading code for it."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, string_at
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from delegate.backends.base import MAX_BINDINGS, MAX_BUFFER_BYTES
from delegate.backends.cpu import arm_features
from delegate.errors import DeviceError
from delegate.process import forking, interrupts
from delegate.process.cores import core_count
from delegate.targets.target import IntegerProducts, Limits, Target, processor_schedule

OLDEST_LLVM = 20  # llvmlite 0.45
PRIVATE_BYTES = 1 << 16  # of a thread's stack, which musl limits to twice this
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
    """As `machine.emit_object`, but without llvmlite's lock, which allows one compile at a time.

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


class MachineCode:
    """It stays in memory until it is closed."""

    def __init__(self, engine: llvm.ExecutionEngine) -> None:
        self._engine = engine

    def address_of(self, function: str) -> int:
        with _in_llvm:
            return self._engine.get_function_address(function)

    def close(self) -> None:
        with _in_llvm:
            self._engine.close()


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"

    @classmethod
    def host(cls) -> "Processor":
        features: dict[str, bool] = {}
        with _in_llvm:
            triple, core = llvm.get_process_triple(), llvm.get_host_cpu_name()
            # On some systems LLVM knows them only from the name.
            with interrupts.suppress(RuntimeError):
                features |= llvm.get_host_cpu_features()
        if triple.startswith("aarch64") and "-linux" in triple:
            features |= arm_features.reported_by_linux()
        # A later entry overrides an earlier one, and what it implies. So the absent ones come last.
        signed = sorted(("+" if present else "-") + name for name, present in features.items())
        return cls(triple, core, ",".join(signed))

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    def has(self, *features: str) -> bool:
        return {f"+{feature}" for feature in features} <= set(self.features.split(","))

    @property
    def target(self) -> Target:
        lanes, registers, products = 4, 32, IntegerProducts.PLAIN
        if self.architecture == "x86_64":
            wide = self.has("avx512f", "avx512bw", "avx512vl")
            lanes, registers = (16, 32) if wide else (8 if self.has("avx2") else 4, 16)
            dot = self.has("avx512vnni" if wide else "avxvnni")
            products = IntegerProducts.VNNI if dot else IntegerProducts.PMADDWD
        elif self.has("dotprod", "i8mm"):
            products = IntegerProducts.I8MM
        elif self.has("dotprod") or self.name.startswith("apple"):
            products = IntegerProducts.SDOT
        elif self.is_arm:
            products = IntegerProducts.SMULL
        limits = Limits(
            bindings=MAX_BINDINGS,
            buffer_bytes=MAX_BUFFER_BYTES,
            lanes=lanes,
            shared_bytes=0,
            private_bytes=PRIVATE_BYTES,
            integer_products=products,
            # Without an instruction for it, LLVM calls a helper that the process may not have.
            float16=self.is_arm or self.has("f16c"),
            wide_vectors=True,
            narrow_lanes=True,
            shuffles=True,
            unaligned_loads=True,
            prefetches=True,
            byte_table=self._byte_table,
            half_arithmetic=self.has("fullfp16") or self.name.startswith("apple"),
        )
        # Arm multiplies by one lane of a register, where x86 loads each input into all lanes.
        return Target(
            limits, processor_schedule(lanes, registers, depth_lanes=4 if self.is_arm else 1)
        )

    @property
    def _byte_table(self) -> int:
        if self.is_arm:
            return 64
        if self.has("avx512f", "avx512bw", "avx512vl", "avx512vbmi"):
            return 128
        return 16 if self.has("avx2") or self.has("ssse3") else 0

    def compile(self, source: str) -> bytes:
        """An object file. The source needs no optimising: see render/llvm_blocks.py."""
        try:
            with next(_emitting), ExitStack() as owned:
                with _in_llvm:
                    # A context keeps every constant that it has seen, so none is used twice.
                    context = owned.enter_context(_closing(llvm.create_context()))
                    parsed = llvm.parse_assembly(source + ROOM_FOR_IMPORTS, context)
                    module, machine = map(
                        owned.enter_context, map(_closing, (parsed, self.machine()))
                    )
                    module.triple, module.data_layout = self.triple, str(machine.target_data)
                    module.verify()  # LLVM would abort the process on what this rejects
                return _emit_object(machine, module)
        except RuntimeError as error:
            raise DeviceError(f"LLVM rejected a kernel: {error}") from error

    def load(self, *object_files: bytes) -> MachineCode:
        # Code reaches its constants by 32-bit offsets. LLVM's own memory manager may map them
        # further apart than that and then aborts, where llvmlite's reserves one block for both.
        with _in_llvm:
            empty = llvm.parse_assembly("")
            engine = llvm.create_mcjit_compiler(empty, self.machine(), use_lmm=True)
            for each in object_files:
                engine.add_object_file(llvm.ObjectFileRef.from_data(each))
            engine.finalize_object()
        return MachineCode(engine)

    def machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        name = SCHEDULED_AS.get(self.name, self.name)
        return target.create_target_machine(
            name, self.features, opt=2, reloc="pic", codemodel="small", jit=True
        )
