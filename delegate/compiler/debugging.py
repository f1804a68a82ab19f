"""Switches for finding a fault. See docs/contributing.md."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from delegate.errors import ModelError
from delegate.lowering.plan import Plan
from delegate.process import interrupts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Debugging:
    fusion: bool = True
    buffer_reuse: bool = True
    dump_dir: Path | None = None

    @classmethod
    def from_environment(cls) -> "Debugging":
        folder = os.environ.get("DELEGATE_DEBUG_DUMP_DIR")
        return cls(
            fusion=not os.environ.get("DELEGATE_DEBUG_NO_FUSION"),
            buffer_reuse=not os.environ.get("DELEGATE_DEBUG_NO_BUFFER_REUSE"),
            dump_dir=Path(folder).expanduser().absolute() if folder else None,
        )


NO_DEBUGGING = Debugging()


def dump(plan: Plan, texts: list[str], functions: list[int], suffix: str, parent: Path) -> None:
    """Writes a plan's source and its list of launches, in a folder named by their digest."""
    files = {f"source{number}{suffix}": text for number, text in enumerate(texts)}
    files["launches.txt"] = _listing(plan, functions)
    folder = parent / hashlib.sha256(repr(files).encode()).hexdigest()[:12]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:  # no other device would help
        interrupts.reraise(error)
        raise ModelError(f"cannot write to DELEGATE_DEBUG_DUMP_DIR: {error}") from error
    log.warning("wrote the source of %d launches to %s", len(plan.launches), folder)


def _listing(plan: Plan, functions: list[int]) -> str:
    lines, launches = [], iter(zip(plan.launches, functions, strict=True))
    for layer in plan.layers:
        members = (f"{index} ({op})" for index, op in zip(layer.nodes, layer.ops, strict=True))
        lines.append(f"nodes {', '.join(members)}: {layer.schedule}")
        for _ in range(layer.launches):
            launch, function = next(launches)
            size = f"{launch.kernel.threads!r} threads in groups of {launch.kernel.group_size}"
            lines.append(f"  kernel {function}: {size}, arguments {list(launch.arguments)}")
    return "\n".join([*lines, ""])
