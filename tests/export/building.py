"""python -m tests.export.building KIND FILE [SANITIZERS]: builds one of the tests' libraries.

It uses the system's compiler, which has the sanitizers, and links probes.c in.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from delegate.cli.export import entries_of
from delegate.export import linking
from delegate.export.exporter import Request, export
from delegate.export.gpus import APIS
from delegate.export.platforms import LINUX, PLATFORMS, Platform
from tests.export import models

WARNINGS = "-Wall -Wextra -Wshadow -Wconversion -Wcast-qual -Wformat=2 -Wvla -Werror".split()
WRAPPED = ("malloc", "calloc", "posix_memalign", "free", "pthread_create")
KINDS = {  # the models, whether with float16 and standalone, and the GPUs' APIs
    "whole": (models.WHOLE, False, True, ()),
    "partial": (models.PARTIAL, False, False, ()),
    "float16": ({models.overflowing: ()}, True, True, APIS),
    "gpus": ({**models.ON_GPUS, models.heavy: ()}, False, False, APIS),
}


class WithPhonesGpus(Platform):
    gpus = PLATFORMS["android-arm64"].gpus


HERE = WithPhonesGpus("x86_64", LINUX)


def requests_for(chosen):
    contents = {make: models.content_of(make) for make in chosen}
    return [
        Request(make.__name__, content, *entries_of([content], (), chosen[make]))
        for make, content in contents.items()
    ]


def build(kind, output, sanitizers=""):
    chosen, *choices = KINDS[kind]
    contents, _ = export(requests_for(chosen), HERE, *choices)
    flags = [*linking.C_FLAGS, *WARNINGS, "-Wno-format-truncation", "-g", "-fno-builtin"]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O1"] * bool(sanitizers)
    flags += ["-shared", "-Wl,-Bsymbolic,--allow-multiple-definition"]
    flags += [f"-Wl,--wrap={name}" for name in WRAPPED]
    with tempfile.TemporaryDirectory() as folder:
        inputs = (
            *contents.sources,
            Path(__file__).with_name("probes.c"),
            *contents.write(Path(folder)),
        )
        subprocess.run(["gcc", *flags, *inputs, "-lm", "-o", output], cwd=folder, check=True)


if __name__ == "__main__":
    build(*sys.argv[1:])
