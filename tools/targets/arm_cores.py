"""Counts every instruction of an inference under qemu, and prices the busy blocks with llvm-mca.

The cycles are an estimate: every load hits the first cache, and no branch is missed.
"""

import os
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.targets import roots
from tools.targets.counted_worker import RUNNERS

PRICED_SHARE = 0.99  # of the instructions. The rest cost what these do on average.
TURNS = 16
BASE = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
V82 = f"{BASE} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
ISA = "-mattr=+v8.6a,+dotprod,+fullfp16,+fp16fml,+i8mm,+bf16"

Block = tuple[str, ...]


@dataclass(frozen=True)
class Core:
    emulated: str  # qemu's name for it
    priced: str  # llvm-mca's
    part: int
    features: str

    def python(self, *options: str) -> list[str]:
        return roots.arm_python(self.system(), self.emulated, *options)

    def system(self) -> Path:
        """LLVM and XNNPACK both read /proc/cpuinfo, which qemu takes from the guest's own root."""

        def make(system: Path) -> None:
            (system / "proc").mkdir(parents=True)
            for name in ("usr", "lib"):
                (system / name).symlink_to(roots.root("python-arm") / name)
            fields = f"Features\t: {self.features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
            # XNNPACK has other kernels for the A55's first variant, which few chips have.
            fields += f"CPU variant\t: 0x1\nCPU part\t: {self.part:#x}\nCPU revision\t: 0\n\n"
            cores = (f"processor\t: {number}\n{fields}" for number in range(os.cpu_count() or 1))
            (system / "proc/cpuinfo").write_text("".join(cores))

        return roots.made(f"core-{self.part:x}", make)


CORES = {
    "a53": Core("cortex-a53", "cortex-a53", 0xD03, BASE),
    "a55": Core("cortex-a76", "cortex-a55", 0xD05, V82),  # qemu has no A55, but this is as able
    "a72": Core("cortex-a72", "cortex-a72", 0xD08, BASE),
    # LLVM prices an A76 as an A57. The N1 is the same core, and has a model of its own.
    "a76": Core("cortex-a76", "neoverse-n1", 0xD0B, V82),
    "a710": Core("max,sve=off,sme=off,pauth=off", "neoverse-n2", 0xD47, f"{V82} asimdfhm i8mm"),
}


def figures_of(core: Core, model: Path, float16: bool) -> dict[str, Any]:
    source = Path(__file__).with_name("count_blocks.c")
    compiler = "gcc", "-O2", "-shared", "-fPIC", source
    plugin = roots.made("count_blocks.so", lambda path: roots.output_of(*compiler, "-o", path))
    figures: dict[str, Any] = {}
    runners = RUNNERS if float16 else RUNNERS[:-1]
    with tempfile.TemporaryDirectory() as folder:
        command = *core.python("-plugin", str(plugin)), "-m", "tools.targets.counted_worker"
        roots.output_of(*command, model.resolve(), *runners, env=os.environ | {"COUNTS": folder})
        for number, runner in enumerate(runners):
            blocks: Counter[Block] = Counter()
            for runs, *code in map(str.split, Path(folder, str(number)).read_text().splitlines()):
                blocks[tuple(code)] += int(runs)
            figures[runner] = _price(core, blocks)
    return figures


def _llvm(tool: str, given: str, *flags: str) -> str:
    command = roots.within("llvm", f"lib/llvm-21/bin/{tool}")
    return roots.output_of(*command, ISA, *flags, given=given)


def _disassembled(words: list[str]) -> dict[str, str]:
    as_bytes = "\n".join(" ".join(f"{x:#x}" for x in bytes.fromhex(each)[::-1]) for each in words)
    printed = _llvm("llvm-mc", as_bytes, "--disassemble", "-triple=aarch64").splitlines()
    lines = [" ".join(each.partition("//")[0].split()) for each in printed]
    # llvm-mca charges 100 cycles for a call, and has no price for hints.
    lines = [re.sub(r"^(bl|blr|ret)\b.*", "b #0", each) for each in lines if each[:1] not in "."]
    lines = [re.sub(r"^(hint|bti|paci|auti|mrs|msr|svc).*", "nop", each) for each in lines]
    return dict(zip(words, lines, strict=True))


def _price(core: Core, blocks: Counter[Block]) -> dict[str, Any]:
    sizes = Counter({block: runs * len(block) for block, runs in blocks.items()})
    total, busy, covered = sizes.total(), [], 0
    for block, size in sizes.most_common():
        if covered < PRICED_SHARE * total:
            busy.append(block)
            covered += size
    spelled = _disassembled(sorted({word for block in busy for word in block}))
    texts = ["\n".join(spelled[word] for word in block) for block in busy]
    source = "".join(f"# LLVM-MCA-BEGIN\n{text}\n# LLVM-MCA-END\n" for text in texts)
    flags = "-mtriple=aarch64", f"-mcpu={core.priced}", "-all-views=false", "-summary-view"

    def cycles_of(turns: int) -> list[int]:
        skipping = "-skip-unsupported-instructions=lack-sched"
        report = _llvm("llvm-mca", source, *flags, skipping, f"-iterations={turns}")
        return list(map(int, re.findall(r"Total Cycles:\s+(\d+)", report)))

    # The difference between two lengths leaves out the filling of the pipeline.
    pairs = zip(cycles_of(TURNS), cycles_of(2 * TURNS), strict=True)
    priced = [
        {"runs": blocks[block], "cycles": (longer - shorter) / TURNS, "code": text}
        for block, text, (shorter, longer) in zip(busy, texts, pairs, strict=True)
    ]
    cycles = sum(each["runs"] * each["cycles"] for each in priced)  # type: ignore[operator]
    return {"instructions": total, "cycles": cycles * total / covered, "blocks": priced}
