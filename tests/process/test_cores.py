"""Linux's files about cores are read from a folder that stands for the root."""

import os

import pytest

from delegate.process import cores
from tests.support import run_python

V2, V1 = "0::/pod/app\n", "5:memory:/app\n3:cpu,cpuacct:/app\n0::/\n"
PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
QUOTAS = [
    ("", {}, 8),
    (V2, {"pod/app/cpu.max": "max 100000\n"}, 8),
    (V2, {"cpu.max": "250000 100000\n"}, 2),
    (V2, {"pod/cpu.max": "300000 100000\n", "pod/app/cpu.max": "600000 100000\n"}, 3),
    (V2, {"pod/app/cpu.max": "20000 100000\n"}, 1),
    (V2, {"pod/app/cpu.max": "6400000 100000\n"}, 8),
    (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", **PERIOD}, 4),
    (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", **PERIOD}, 8),
]
CAPACITIES = [
    ([], range(8)),
    ([414] * 4 + [1024] * 4, range(4, 8)),
    ([325] * 4 + [828] * 3 + [1024], range(4, 8)),
]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def capacities(*values):
    return {f"sys/devices/system/cpu/cpu{core}/cpu_capacity": f"{x}\n" for core, x in values}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    return tmp_path


@pytest.mark.parametrize(("groups", "files", "count"), QUOTAS)
def test_a_quota_limits_the_cores(root, groups, files, count):
    write(root, {"proc/self/cgroup": groups})
    write(root / "sys/fs/cgroup", files)
    assert cores.core_count() == count


@pytest.mark.parametrize(("values", "big"), CAPACITIES)
def test_little_cores_are_told_from_big_ones(root, values, big):
    write(root, capacities(*enumerate(values)))
    assert cores.big_cores() == set(big)


@pytest.mark.skipif(cores.core_count() < 2, reason="it needs two cores")
def test_helpers_keep_to_the_big_cores_and_the_caller_is_left_as_it_was(tmp_path):
    allowed = sorted(os.sched_getaffinity(0))
    write(tmp_path, capacities(*((core, 1024 if core == allowed[0] else 300) for core in allowed)))
    run_python(f"""
        import os, pathlib
        from delegate.backends.cpu import pool
        from delegate.process import cores
        cores.ROOT = pathlib.Path({str(tmp_path)!r})
        import threading
        for workers, wanted in (1, {allowed[:1]}), (2, {allowed}):
            with pool._on_big_cores(workers):
                seen = []
                thread = threading.Thread(target=lambda: seen.extend(os.sched_getaffinity(0)))
                thread.start()
                thread.join()
            assert sorted(seen) == wanted and sorted(os.sched_getaffinity(0)) == {allowed}
    """)
