"""Runs under qemu: one warm call of a model by each runner, between the plugin's marks."""

import ctypes
import sys
from pathlib import Path

from delegate import load_delegate
from delegate.measuring import interpreters

MARK, DISCARDED = 4242, 99  # see count_blocks.c
RUNNERS = "xnnpack", "ours", "float16"


def count(model: Path, runners: list[str]) -> None:
    call = ctypes.CDLL(None).syscall
    for runner in runners:
        options = {"backend": "cpu", "num_threads": 1, "cache_allowed": False}
        options["precision_loss_allowed"] = runner == "float16"
        delegates = [] if runner == "xnnpack" else [load_delegate(options)]
        interpreter = interpreters.load(model.read_bytes(), 1, delegates)
        inputs = interpreters.seeded_inputs(interpreter.get_input_details())
        interpreters.infer(interpreter, inputs)
        for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(detail["index"], value)
        number = RUNNERS.index(runner)
        call(MARK, DISCARDED)
        interpreter.invoke()
        call(MARK, number)


if __name__ == "__main__":
    count(Path(sys.argv[1]), sys.argv[2:])
