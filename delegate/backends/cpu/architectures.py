"""The few instructions that the scheduler needs, and that differ between processors."""

from delegate.backends.cpu.native import Function, Word


class Architecture:
    """One of which we know nothing."""

    flush_bits = 0  # of the floating-point mode, which flush denormals to zero

    def pause(self, f: Function) -> None:
        """Waits a moment, inside a spin."""

    def float_mode(self, f: Function) -> Word:
        return f.variable(0).load()

    def set_float_mode(self, f: Function, mode: Word) -> None:
        """Each thread has its own."""


class _X86(Architecture):
    flush_bits = 1 << 15 | 1 << 6  # MXCSR's FTZ and DAZ

    def pause(self, f: Function) -> None:
        f.emit("call void @llvm.x86.sse2.pause()")

    def float_mode(self, f: Function) -> Word:
        mode = f.variable(0)
        f.emit(f"call void @llvm.x86.sse.stmxcsr(ptr {mode.pointer})")
        return mode.load()

    def set_float_mode(self, f: Function, mode: Word) -> None:
        f.emit(f"call void @llvm.x86.sse.ldmxcsr(ptr {f.variable(mode).pointer})")


class _Arm(Architecture):
    flush_bits = 1 << 24  # FPCR's FZ

    def pause(self, f: Function) -> None:
        f.emit("call void @llvm.aarch64.isb(i32 15)")

    def float_mode(self, f: Function) -> Word:
        return f.compute("call i64 @llvm.aarch64.get.fpcr()")

    def set_float_mode(self, f: Function, mode: Word) -> None:
        f.emit(f"call void @llvm.aarch64.set.fpcr(i64 {mode})")


def architecture_named(name: str) -> Architecture:
    return {"x86_64": _X86, "aarch64": _Arm}.get(name, Architecture)()
