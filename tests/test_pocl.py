import json
import os

import pytest

from tests.conftest import devices_of
from tests.support import run_python

CORES_OF_NEW_THREADS = """
    import os, delegate
    from delegate.backends.opencl.pocl_threads import native_threads
    os.sched_setaffinity(0, {cores})
    before = native_threads()
    delegate.get_backend("opencl").devices()
    print([sorted(os.sched_getaffinity(thread)) for thread in native_threads() - before])
    assert os.sched_getaffinity(0) == set({cores})
"""


def test_its_threads_get_a_core_each_and_none_outside_the_process(request):
    devices, cores = devices_of(request, "opencl"), list(range(os.cpu_count()))
    if not all(each.is_pocl for each in devices) or os.sched_getaffinity(0) != set(cores):
        pytest.skip("it needs every core, and PoCL as the only driver")
    every, last = (
        json.loads(run_python(CORES_OF_NEW_THREADS.format(cores=allowed)).stdout)
        for allowed in (cores, cores[-1:])
    )
    assert sorted(every) == [[core] for core in cores]
    assert last and all(own == cores[-1:] for own in last)
