import re

from tests.support import ROOT
from tools import op_table


def test_the_table_of_ops_is_current():
    assert op_table.PAGE.read_text() == op_table.current_page(), "run python tools/op_table.py"


def test_the_architecture_page_shows_what_its_convolution_compiles_to():
    page, names = (ROOT / "docs/architecture.md").read_text(), {}
    code, excerpt = (page.split(f"```{x}\n")[1].split("```")[0] for x in ("python", "c"))
    exec(code, names)
    executable = names["executable"]
    source = iter(bytes(executable.code[0]).decode().splitlines())
    shown = [x for x in excerpt.splitlines() if not x.strip().startswith(("...", "//"))]
    assert shown and [line for line in shown if line not in source] == []  # and in that order
    (step,), (layer,), prose = executable.steps, executable.layers, " ".join(page.split())
    assert f"{step.groups} groups of {step.group_size} threads" in prose
    assert "{} rows by {} columns".format(*re.findall(r"\d+", layer.schedule)) in prose
