"""The Python side of plugin.c. Libraries that users have built call these, so they never change."""

import ctypes
import os

from delegate.options import Options
from delegate.process import interrupts
from delegate.runtime.runtime import Runtime
from delegate.tflite.bridge import start_delegate

PROBLEM_BYTES = 4096

_delegates: dict[int, Runtime] = {}


def _create(
    keys: int, values: int, count: int, _problem: int, _call: interrupts.CallAttempt
) -> int:
    def strings(address: int) -> list[str]:
        return [os.fsdecode(x or b"") for x in (ctypes.c_char_p * count).from_address(address)]

    entries = dict(zip(strings(keys), strings(values), strict=True)) if count else {}
    runtime, address = start_delegate(Options.from_dict(entries))
    _delegates[address] = runtime
    return address


def _explain(error: BaseException, _keys: int, _values: int, _count: int, problem: int) -> int:
    text = str(error).encode("ascii", "backslashreplace")[: PROBLEM_BYTES - 1]
    (ctypes.c_char * PROBLEM_BYTES).from_address(problem).value = text
    return 0


def _destroy(address: int, *_unused: object) -> int:
    """Forgets a delegate that `create` made.

    An interpreter that still uses the delegate keeps its partitions.
    """
    _delegates.pop(address, None)
    return 0


# Gives the address of a TfLiteDelegate, or zero with the cause written at `problem`.
create = interrupts.deferring(_create, _explain)
destroy = interrupts.deferring(_destroy, lambda *_: 0)
