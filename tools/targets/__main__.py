"""`python -m tools.targets`: compilers' counts for GPUs and arm64 cores that are not here."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from delegate.cli.framework import Exit, Result, subcommand
from delegate.cli.output import Block, table
from delegate.errors import InputError
from tools.measurement import model_files
from tools.targets import arm_cores, goals, gpus
from tools.targets.plans import type_of

log = logging.getLogger("delegate.tools")

Row = dict[str, Any]

TARGETS = [*gpus.GPUS, *arm_cores.CORES]
COLUMNS = {
    "products": "products",
    "depthwise": "depthwise",
    "bound": "bound / peak",
    "with_half_arithmetic": "half arithmetic",
    "with_half_storage": "half storage",
    "registers": "registers",
    "spills": "spills",
    "starved": "starved",
    "over_xnnpack": "instructions / XNNPACK's",
    "cycles": "cycles / XNNPACK's",
}


@subcommand(
    "my_models/", "model.tflite --target g610-vulkan --check", program="python -m tools.targets"
)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--target", "names", multiple=True, type=click.Choice(TARGETS), help="Only these.")
@click.option("--fp16/--no-fp16", default=True, help="Also count with precision loss allowed.")
@click.option("--check", is_flag=True, help="Fail if a figure misses its goal.")
def main(paths: tuple[Path, ...], names: tuple[str, ...], fp16: bool, check: bool) -> Result:
    """Counts the instructions of the models in PATHS on each target. None of this is a time.

    It needs x86-64 Debian, mmdebstrap and gcc, and unpacks what else it uses into build/targets.
    The JSON has every launch, and every busy block of arm64 code.
    """
    if not (models := model_files(paths)):
        raise InputError(f"there is no .tflite file in {', '.join(map(str, paths))}")
    rows: list[Row] = []
    for name in names or TARGETS:
        rows += (_on_gpu if name in gpus.GPUS else _on_core)(name, models, fp16)
    missed = [miss for row in rows for miss in goals.misses(row)]
    code = Exit.CHECK_FAILED if check and missed else Exit.OK
    return Result({"rows": rows, "missed": missed}, [_table(rows), *missed], code)


def _row(name: str, model: Path) -> Row:
    log.info("counting %s on %s", model.name, name)
    return {"target": name, "model": model.stem, "type": type_of(model)}


def _on_gpu(name: str, models: Sequence[Path], fp16: bool) -> Iterator[Row]:
    gpu = gpus.GPUS[name]
    with gpu.start() as compiler:
        for model in models:
            row = _row(name, model) | gpus.figures_of(gpu, compiler, model, float16=False)
            if fp16 and row["type"] == "float" and row["instructions"]:
                row["float16"] = half = gpus.figures_of(gpu, compiler, model, float16=True)
                how = "arithmetic" if compiler.target.limits.half_arithmetic else "storage"
                row[f"with_half_{how}"] = half["instructions"] / row["instructions"]
                row["spills"] += half["spills"]
                row["starved"] += half["starved"]
            yield row


def _on_core(name: str, models: Sequence[Path], fp16: bool) -> Iterator[Row]:
    core = arm_cores.CORES[name]
    for model in models:
        row = _row(name, model)
        row |= arm_cores.figures_of(core, model, fp16 and row["type"] == "float")
        row["over_xnnpack"] = row["ours"]["instructions"] / row["xnnpack"]["instructions"]
        row["cycles"] = row["ours"]["cycles"] / row["xnnpack"]["cycles"]
        if "float16" in row:
            how = "arithmetic" if "asimdhp" in core.features else "storage"
            row[f"with_half_{how}"] = row["float16"]["instructions"] / row["ours"]["instructions"]
        yield row


def _table(rows: Sequence[Row]) -> Block:
    shown = [key for key in COLUMNS if any(key in row for row in rows)]

    def cell(value: object) -> object:
        return f"{value:.2f}" if isinstance(value, float) else value

    cells = [(x["target"], x["model"], *(cell(x.get(key, "")) for key in shown)) for x in rows]
    headings = "target", "model", *(COLUMNS[key] for key in shown)
    return table(headings, cells, range(2, len(headings)))


if __name__ == "__main__":
    main()
