"""python -m tests.export.worker LIBRARY FILE: swaps a file's pickled calls for their answers.

Each model runs twice: through the C API, and in the stock interpreter with the library's delegate.
"""

import pickle
import sys
from pathlib import Path

from delegate.measuring import interpreters
from tests.export.c_api import CApi, Interpreter


def answers(library, content, calls):
    with Interpreter(CApi(library), content, threads=2) as alone:
        found = [alone.ask(inputs) for inputs in calls]
    gpu = interpreters.stock_module().load_delegate(library)
    subject = interpreters.parse(content, 2, [gpu], xnnpack=False)
    for inputs in calls:
        interpreters.allocate(subject, [each.shape for each in inputs])
        found.append(interpreters.infer(subject, inputs))
    return found


if __name__ == "__main__":
    jobs = pickle.loads((file := Path(sys.argv[2])).read_bytes())
    file.write_bytes(pickle.dumps([answers(sys.argv[1], *job) for job in jobs]))
