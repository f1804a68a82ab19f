"""python -m tests.export.worker LIBRARY FILE HOST: swaps a file's pickled calls for their answers.

The host is `alone`, for the library's own C API, or `stock`, for its delegate in the stock
interpreter. Only the second loads NumPy, whose BLAS may be set to kernels that an old core lacks.
"""

import pickle
import sys
from pathlib import Path

from tests.export.c_api import CApi, Interpreter


def alone(library, content, calls):
    with Interpreter(CApi(library), content, threads=2) as interpreter:
        return [interpreter.ask_raw(inputs) for inputs in calls]


def stock(library, content, calls):
    from delegate.measuring import interpreters

    gpu = interpreters.stock_module().load_delegate(library)
    subject, found = interpreters.parse(content, 2, [gpu], xnnpack=False), []
    for inputs in calls:
        interpreters.allocate(subject, [each.shape for each in inputs])
        found.append(interpreters.infer(subject, inputs))
    return found


if __name__ == "__main__":
    library, file, host = sys.argv[1], Path(sys.argv[2]), globals()[sys.argv[3]]
    file.write_bytes(pickle.dumps([host(library, *job) for job in pickle.loads(file.read_bytes())]))
