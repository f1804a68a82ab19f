"""Compiles the library's C and links it with the kernels, by the clang and lld in Zig's wheel.

No system's headers or libraries are needed. The linker is shown stubs, which only name the imports.
"""

import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from delegate.codegen.native.scheduler import CLAIMS, SHARED_EFFORT
from delegate.errors import BackendUnavailableError
from delegate.export.platforms import Platform
from delegate.process.cores import core_count

SOURCES = Path(__file__).with_name("library")
PAGE_BYTES = 16384  # Android 15 may have such pages, and so has a Raspberry Pi 5

C_FLAGS = [
    *("-std=gnu17", "-O2", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-math-errno"),  # weights must come out as NumPy packs them
    *(f"-DCLAIMS={CLAIMS}", f"-DSHARED_EFFORT={SHARED_EFFORT}"),
]
# Nothing may call for a compiler's support library.
FREESTANDING = ["-nostdinc", "-ffreestanding", "-fno-stack-protector", "-fno-ident"]
FREESTANDING += ["-fbuiltin", "-fno-builtin-bcmp"]  # copies of a few bytes stay inline
LINKER_FLAGS = [
    *("--no-undefined", "--as-needed", "--strip-all", "--gc-sections"),
    *("--hash-style=both", "--build-id", "--eh-frame-hdr"),
    *("-z", f"max-page-size={PAGE_BYTES}", "-z", f"common-page-size={PAGE_BYTES}"),
    *("-z", "now", "-z", "relro", "-z", "noexecstack"),
]
LIBRARY_FLAGS = [
    "-shared",
    "-Bsymbolic",  # or the stock library, or another exported one, might answer our own calls
    "--allow-multiple-definition",  # equal names are equal code
]
# A program that was linked with the stock library asks for this version.
VERSIONS = (
    "VERS_1.0 { global: TfLite*; tflite_plugin_*; LiteRtAcceleratorImpl; Java_*; local: *; };"
)
# What LLVM calls where a processor has no instruction.
MATHS = "atan2 atan2f ceil ceilf cosf floor floorf fmod fmodf rint rintf sinf".split()


@dataclass(frozen=True)
class Contents:
    """All of a library that is generated."""

    manifest: bytes
    kernels: Sequence[str]  # their symbols, in the order of their numbers
    object_files: Sequence[bytes]
    is_standalone: bool
    has_java: bool = False

    @property
    def sources(self) -> list[Path]:
        folders = [
            "",
            "gpu",
            "hosts",
            *["standalone"] * self.is_standalone,
            *["java"] * self.has_java,
        ]
        return [path for folder in folders for path in sorted((SOURCES / folder).glob("*.c"))]

    def write(self, folder: Path) -> list[str]:
        """Writes an assembler's file and the object files into a folder, and gives their names."""
        (folder / "manifest.bin").write_bytes(self.manifest)
        lines = [
            *('.section .note.GNU-stack,"",%progbits', ".globl manifest, kernels"),
            *(".section .rodata", ".balign 64", "manifest:", '.incbin "manifest.bin"'),
            *('.section .data.rel.ro,"aw"', ".balign 8", "kernels:"),
            *(f".quad {symbol}" for symbol in self.kernels),
        ]
        (folder / "manifest.s").write_text("\n".join([*lines, ""]))
        names = [f"kernels{number}.o" for number in range(len(self.object_files))]
        for name, content in zip(names, self.object_files, strict=True):
            (folder / name).write_bytes(content)
        return ["manifest.s", *names]


class Toolchain:
    """clang and lld for one platform. Raises BackendUnavailableError if they are not installed."""

    def __init__(self, platform: Platform) -> None:
        spec = importlib.util.find_spec("ziglang")
        if not (spec and spec.origin):
            raise BackendUnavailableError(
                "exporting needs a linker: pip install 'delegate[export]'"
            )
        self._platform, self._home = platform, Path(spec.origin).parent

    def link(self, contents: Contents, name: str) -> bytes:
        """The bytes of a library that calls itself by that name."""
        with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(core_count()) as pool:
            folder = Path(temporary)
            assembly, *kernels = contents.write(folder)
            jobs = [
                pool.submit(self._compile, folder, source, f"own{number}.o")
                for number, source in enumerate([*contents.sources, folder / assembly])
            ]
            stubs = [self._stub(folder, *pair) for pair in self._imports().items()]
            (folder / "versions").write_text(VERSIONS)
            flags = [*LINKER_FLAGS, *LIBRARY_FLAGS, "--version-script=versions", f"--soname={name}"]
            inputs = [*(job.result() for job in jobs), *kernels, *stubs]
            # A long command would not fit on Windows.
            (folder / "inputs").write_text("\n".join(inputs))
            self._run(folder, "ld.lld", *flags, "@inputs", "-o", "linked")
            return (folder / "linked").read_bytes()

    def link_program(self, source: Path, more_imports: Sequence[str]) -> bytes:
        """The bytes of a program that has its own `_start`, and that needs only our headers."""
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            stubs = [self._stub(folder, *pair) for pair in self._imports(more_imports).items()]
            flags = [*LINKER_FLAGS, "-pie", f"--dynamic-linker={self._platform.dynamic_linker}"]
            own = self._compile(folder, source, "own.o")
            self._run(folder, "ld.lld", *flags, own, *stubs, "-o", "linked")
            return (folder / "linked").read_bytes()

    def _imports(self, more: Sequence[str] = ()) -> dict[str, list[str]]:
        """The functions that may be imported, by the name of their library."""
        header = (SOURCES / "system.h").read_text()
        declared = [*re.findall(r"^\w[\w *]* \**(\w+)\(", header, re.MULTILINE), *more]
        loading = [name for name in declared if name.startswith("dl")]
        rest = [name for name in declared if name not in loading]
        if self._platform.is_android:
            return {"libc.so": rest, "libm.so": MATHS, "libdl.so": loading}
        threads = [name for name in rest if name.startswith(("pthread_", "sem_"))]
        # Until glibc 2.34 these had a library of their own, which is still there.
        return {
            "libpthread.so.0": threads,
            "libc.so.6": rest,
            "libm.so.6": MATHS,
            "libdl.so.2": loading,
        }

    def _stub(self, folder: Path, library: str, functions: Iterable[str]) -> str:
        source = folder / f"{library}.s"
        source.write_text(
            "".join(f".globl {x}\n.type {x},%function\n{x}: ret\n" for x in functions)
        )
        compiled = self._compile(folder, source, f"{library}.o")
        self._run(folder, "ld.lld", "-shared", f"--soname={library}", compiled, "-o", library)
        return library

    def _compile(self, folder: Path, source: Path, output: str) -> str:
        flags = [f"--target={self._platform.triple}"]
        if source.suffix == ".c":
            flags += [*C_FLAGS, *FREESTANDING, "-isystem", str(self._home / "lib" / "include")]
            flags += ["-iquote", str(SOURCES)]
            flags += ["-mno-outline-atomics"] * (self._platform.architecture == "aarch64")
        self._run(folder, "clang", *flags, "-c", str(source), "-o", output)
        return output

    def _run(self, folder: Path, *arguments: str) -> None:
        command = [str(self._home / "zig"), *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{arguments[0]} failed: {done.stderr.strip()}")
