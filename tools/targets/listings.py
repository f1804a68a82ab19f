"""Reads what each GPU compiler prints of a kernel."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Instruction(NamedTuple):
    pipe: str  # "free" for one that takes no slot from the threads' own
    slots: float = 1
    multiply_adds: float = 0  # counted only for a compiler that unrolls loops in part


@dataclass
class Listing:
    registers: int
    spills: bool
    code: list[Instruction] = field(default_factory=list)
    jumps: list[tuple[int, int]] = field(default_factory=list)  # backwards: to where, from where


def _last(pattern: str, text: str) -> int:
    """A driver may first print shaders of its own."""
    return int(re.findall(pattern, text)[-1])


def _labelled(
    listing: Listing, lines: Iterable[str], label: str, classify: Callable[[str], Instruction]
) -> Listing:
    places: dict[str, int] = {}
    for line in lines:
        if found := re.match(f"({label}):", line):
            places[found[1]] = len(listing.code)
            continue
        listing.code.append(classify(line))
        for name in set(re.findall(label, line)) & set(places):
            listing.jumps.append((places[name], len(listing.code)))
    return listing


def _mali_statistics(text: str) -> Listing:
    return Listing(_last(r"(\d+) registers used", text), _last(r"(\d+):\d+ spills", text) > 0)


def _mali_code(text: str) -> list[str]:
    before = text[: text.rindex("MESA_SHADER_COMPUTE shader:")]
    return before.splitlines()


def valhall(text: str) -> Listing:
    """Its pipes run side by side. Shifts and integer products have the slow one."""
    pipes = {
        "load": "LD_|LOAD|STORE|LEA_|ATOM|ACMPXCHG|AXCHG",
        "fma": "FMA|FADD|IDP",
        "sfu": r"\w*SHIFT|IMUL|FRCP|FRSQ|FEXP|FLOG|CLPER|MUX",
    }
    listing, lines = _mali_statistics(text), _mali_code(text)
    start = max(at for at, line in enumerate(lines) if line.startswith("}"))
    for line in (each.strip() for each in lines[start:] if each.startswith("   ")):
        pipe = next((name for name, each in pipes.items() if re.match(each, line)), "cvt")
        listing.code.append(Instruction(pipe))
        if back := re.search(r"BRANCH.*offset:(-\d+)", line):
            listing.jumps.append((len(listing.code) + int(back[1]), len(listing.code)))
    return listing


def bifrost(text: str) -> Listing:
    """A tuple has a slot for each of two pipes, which start with * and +."""
    lines = [each.strip() for each in _mali_code(text)]
    start = max(at for at, line in enumerate(lines) if line == "clause_0:")
    kept = (each for each in lines[start:] if re.match(r"clause_\d+:|[*+]", each))
    return _labelled(
        _mali_statistics(text),
        kept,
        r"clause_\d+",
        lambda line: Instruction("free" if line[1:].startswith("NOP") else "alu"),
    )


def adreno(text: str) -> Listing:
    text = text[text.rindex("Native code") :].replace("MESA: info: ", "")
    lines = [re.sub(r"^.*\[[0-9a-fx_]+\]\s*", "", x).strip() for x in text.splitlines()[1:]]
    end = max(at for at, line in enumerate(lines) if re.search(r"(^|\))end$", line))

    def classify(line: str) -> Instruction:
        repeats = re.search(r"\(rpt(\d)\)", line)
        pipe = "free" if re.search(r"(^|\))nop$", line) else "alu"
        return Instruction(pipe, 1 + int(repeats[1]) if repeats else 1)

    listing = Listing(4 * _last(r"(\d+) full", text), bool(re.search(r"\bstp\.", text)))
    return _labelled(listing, (x for x in lines[:end] if x[:1] not in ";@"), r"\bl\d+", classify)


def amd(text: str) -> Listing:
    """The scalar unit issues beside the vector ones."""
    body = text[text.rindex("BB0:") :].partition("*** SHADER STATS")[0]
    lines = (each.strip() for each in body.splitlines())
    return _labelled(
        Listing(_last(r"\nVGPR[Ss]: (\d+)", text), _last(r"Spilled VGPRs: (\d+)", text) > 0),
        (each for each in lines if re.match(r"BB|[sv]_|buffer_|global_|ds_|scratch_", each)),
        r"BB\d+",
        lambda line: Instruction("free" if line.startswith("s_") else "alu"),
    )


def v3d(text: str) -> Listing:
    """A jump counts in bytes, from the end of its three delay slots."""
    listing = Listing(_last(r"(\d+) max-temps", text), _last(r"(\d+):\d+ spills", text) > 0)
    for line in re.findall(r"0x[0-9a-f]{16} (.*)", text[text.rindex("QPU:") :]):
        listing.code.append(Instruction("alu"))
        if back := re.match(r"bu\S*\s+(-\d+)", line):
            end = len(listing.code) + 3
            listing.jumps.append((end + int(back[1]) // 8, end))
    return listing


def nvidia(text: str) -> Listing:
    """Of nvdisasm. The listing ends in a jump to itself, which never runs."""
    lines = re.findall(r"^(\.L_x_\d+:)|/\*[0-9a-f]{4,}\*/\s+(.*);", text, re.M)
    code = ["".join(each) for each in lines]
    end = max(at for at, line in enumerate(code) if re.search(r"\b(EXIT|RET)", line))
    products = {"FFMA": 1, "HFMA2": 2, "IDP": 4}

    def classify(line: str) -> Instruction:
        name = re.sub(r"^@\S+ ", "", line).split()[0].split(".")[0]
        return Instruction("alu", multiply_adds=products.get(name, 0))

    listing = Listing(_last(r"SHI_REGISTERS=(\d+)", text), bool(re.search(r"\bSTL\b", text)))
    return _labelled(listing, code[: end + 1], r"\.L_x_\d+", classify)


def intel(text: str) -> Listing:
    """Of ocloc: a kernel's description, then its code. An instruction may serve only some lanes."""
    width = _last(r"simd_size:\s+(\d+)", text)
    lines = (each.strip() for each in text[text.index("L0:") :].splitlines())

    def classify(line: str) -> Instruction:
        lanes = re.search(r"\((\d+)\|M\d+\)", line)
        # Halves take half the registers and half the time, as a packed instruction's do.
        share = (
            (0.5 if re.search(r"\bmad\b.*:hf", line) else 1)
            * max(int(lanes[1]) if lanes else 0, 8)
            / width
        )
        products = 4 if " dp4a " in f" {line}" else bool(re.search(r"\bmad\b.*:h?f\b", line))
        return Instruction("alu", share, share * products)

    listing = Listing(_last(r"grf_count:\s+(\d+)", text), bool(re.search("spill|scratch", text)))
    return _labelled(listing, (x for x in lines if x and "illegal" not in x), r"\bL\d+", classify)
