"""A library has to compute as the CPU backend does here, as one step can upset an 8-bit model."""

import re

import pytest

from delegate.backends.cpu.host import host_processor
from delegate.export.platforms import PLATFORMS
from delegate.targets.cpu import cpu_target
from tests.export import models
from tests.export.c_api import CApi, Interpreter
from tests.export.calls import CALLS


def test_its_level_has_this_processors_vectors_and_byte_tables(library, capfd):
    if not (host := host_processor()).has("avx2"):
        pytest.skip("the lowest level has no byte tables")
    make = next(iter(models.WHOLE))
    with Interpreter(CApi(library("whole")), models.content_of(make)) as interpreter:
        interpreter.ask(CALLS[make][0])
    (level,) = re.findall(r"x86_64 CPU \((.*)\)", capfd.readouterr().err)
    ours, own = (cpu_target(x).limits for x in (PLATFORMS["linux-x86_64"].processors[level], host))
    if own.lanes == 8 or host.has("avx512vnni"):  # AVX-512 alone has no level
        assert (ours.lanes, ours.byte_table) == (own.lanes, own.byte_table)
    else:
        assert level == "avx2"
