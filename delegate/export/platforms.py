"""The systems that a library can be exported for."""

from dataclasses import dataclass

from delegate.targets.cpu import LEVELS, processor_at
from delegate.targets.target import Processor

LINUX, ANDROID = "unknown-linux-gnu", "unknown-linux-android24"


@dataclass(frozen=True)
class Platform:
    """An architecture and a system, as LLVM's triples name them."""

    architecture: str
    system: str

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{self.system}"

    @property
    def is_android(self) -> bool:
        return self.system == ANDROID

    @property
    def dynamic_linker(self) -> str:
        if self.is_android:
            return "/system/bin/linker64"
        is_arm = self.architecture == "aarch64"
        return "/lib/ld-linux-aarch64.so.1" if is_arm else "/lib64/ld-linux-x86-64.so.2"

    @property
    def gpus(self) -> tuple[str, ...]:
        """The schedules of the GPUs that are found beside its processors."""
        if self.architecture == "x86_64":
            return "amd", "nvidia", "intel"
        return ("mali", "adreno") if self.is_android else ("mali", "adreno", "v3d", "nvidia")

    @property
    def processors(self) -> dict[str, Processor]:
        """A processor for each instruction level, the best first."""
        levels = [name for name, (family, _) in LEVELS.items() if family == self.architecture]
        return {name: processor_at(name, self.system) for name in reversed(levels)}


PLATFORMS = {
    "linux-x86_64": Platform("x86_64", LINUX),
    "linux-arm64": Platform("aarch64", LINUX),
    "android-arm64": Platform("aarch64", ANDROID),
    "android-x86_64": Platform("x86_64", ANDROID),
}
