"""Threads, closing, collection, fork and exit."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from delegate import get_backend, ops
from delegate.graph.params import MatmulParams
from delegate.modelbuilder import ModelBuilder
from delegate.process import forking
from tests.support import (
    assert_same,
    create,
    infer,
    load,
    noise,
    noise_for,
    run_python,
    small_model,
)

CONTENT = small_model().build()


def assert_right(interpreter, seed=0):
    inputs = noise_for(interpreter, seed)
    assert_same(infer(interpreter, inputs), infer(load(CONTENT), inputs))


def on_new_thread(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


def test_create_invoke_and_destroy_on_three_threads(backend):
    gpu = on_new_thread(lambda: create(backend))
    held = [on_new_thread(lambda: load(CONTENT, gpu))]
    on_new_thread(lambda: assert_right(held[0]))
    on_new_thread(held.clear)
    assert gpu.report.memory_bytes == 0


@pytest.mark.parametrize("shared", [True, False], ids=["one delegate", "one each"])
def test_eight_threads_at_once(backend, shared):
    gpu, start = create(backend), threading.Barrier(8, timeout=120)

    def serve(number):
        subject = load(CONTENT, gpu if shared else create(backend))
        start.wait()
        for call in range(30):
            assert_right(subject, number * 30 + call)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))


def test_the_users_own_gl_context_stays_current(backend):
    if backend.name not in ("OPENGL", "VULKAN"):
        pytest.skip("its driver has nothing to do with OpenGL")
    run_python(f"""
        import moderngl
        from delegate.backends.opengl import egl
        from tests.support import check, small_model
        own = moderngl.create_context(standalone=True, backend="egl")
        buffer, current = own.buffer(b"mine"), egl.function("eglGetCurrentContext", egl.c_void_p)
        before = current()
        check(small_model(), {backend.name!r})
        assert before and current() == before
        assert buffer.read() == b"mine" and moderngl.get_context() is own
    """)


def test_a_hundred_interpreters_share_one_device(backend):
    devices, threads = list(get_backend(backend).all_devices()), threading.active_count()
    interpreters = [load(CONTENT, create(backend)) for _ in range(100)]
    for seed, interpreter in enumerate(interpreters):
        assert_right(interpreter, seed)
    assert get_backend(backend).all_devices() == devices and threading.active_count() <= threads


def test_closing_while_another_thread_invokes(backend):
    gpu, running = create(backend), threading.Event()
    interpreter = load(CONTENT, gpu)

    def invoke_until_it_fails():
        while True:
            assert_right(interpreter)
            running.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(invoke_until_it_fails)
        running.wait(60)
        gpu.close()
        with pytest.raises(RuntimeError, match="closed"):
            future.result(60)


def test_collection_in_any_order(backend):
    for order in itertools.permutations(("delegate", "interpreter", "view")):
        held = {"delegate": create(backend)}
        held["interpreter"] = load(CONTENT, held["delegate"])
        (want,) = infer(held["interpreter"], noise_for(held["interpreter"]))
        held["view"] = held["interpreter"].tensor(3)()
        for name in order:
            assert "view" not in held or (held["view"] == want).all()
            del held[name]
            gc.collect()


def test_after_fork_the_child_works_or_is_told_to_spawn(backend):
    done = run_python(f"""
        import os, signal, sys
        from tests.runtime.test_lifetime import CONTENT, assert_right, create, load
        def fresh(name):
            return load(CONTENT, create(name))
        inherited = fresh({backend.name!r})
        assert_right(inherited)
        if os.fork():
            assert os.wait()[1] == 0
            assert_right(inherited)
            sys.exit()
        signal.alarm(120)
        for make in (lambda: inherited, lambda: fresh({backend.name!r}), lambda: fresh("unset")):
            try:
                assert_right(make())
                print("right")
            except (RuntimeError, ValueError) as error:
                print("spawn" if "spawn" in str(error) else error)
        del inherited
    """)
    forced = "right" if backend.name == "CPU" else "spawn"
    assert done.stdout.split() == [forced, forced, "right"]


@pytest.mark.parametrize(
    "inside",
    [
        "delegate.backends.cpu.host:host_processor",
        "delegate.codegen.index:literal",
        "llvmlite.binding:ModuleRef.verify",
        "delegate.codegen.native.toolchain:_emit_object",
    ],
    ids=["listing devices", "building a kernel", "in llvmlite", "in LLVM"],
)
def test_a_child_forked_while_another_thread_compiles(inside):
    run_python(f"""
        import contextlib, os, pkgutil, signal, threading, time
        from llvmlite.binding import ffi
        from tests.runtime.test_lifetime import CONTENT, assert_right, create, load
        owner, _, name = {inside!r}.replace(":", ".").rpartition(".")
        owner, arrived, gpus = pkgutil.resolve_name(owner), threading.Event(), []
        real = getattr(owner, name)
        def slow(*arguments):
            setattr(owner, name, real)
            with ffi.lib._lock if name == "verify" else contextlib.nullcontext():
                arrived.set()
                time.sleep(0.3)
                return real(*arguments)
        setattr(owner, name, slow)
        def compile_():
            gpus.append(create("cpu"))
            assert_right(load(CONTENT, gpus[0]))
        (thread := threading.Thread(target=compile_)).start()
        assert arrived.wait(60)
        if not os.fork():
            signal.alarm(30)
            assert_right(load(CONTENT, create("cpu", cache_allowed=False)))
            for gpu in gpus:
                gpu.close()
            os._exit(0)
        assert os.wait()[1] == 0
        thread.join()
    """)


def test_a_fork_waits_for_a_matrix_product():
    held = []

    class Watched(np.ndarray):
        def __matmul__(self, other):
            held.append(forking.IN_BLAS._is_owned())
            return np.asarray(self) @ other

    weights = noise(4, 3, 3, 4).view(Watched)
    model = ModelBuilder()
    model.op("BATCH_MATMUL", weights, noise(4, 2))
    ops.evaluate(replace(model.nodes[0], params=MatmulParams(False, False)), [weights, noise(4, 2)])
    assert held == [True]


def test_use_after_close_is_an_error(backend):
    with create(backend) as gpu:
        interpreter = load(small_model(), gpu)
        assert gpu.report.memory_bytes > 0
    gpu.close()
    assert gpu.report.memory_bytes == 0
    with pytest.raises(RuntimeError, match="closed"):
        interpreter.invoke()
    with pytest.raises(RuntimeError, match="closed"):
        load(small_model(), gpu)


def test_deleting_the_interpreter_frees_device_memory(backend):
    gpu = create(backend)
    view = load(small_model(), gpu).tensor(0)()
    gc.collect()
    assert gpu.report.memory_bytes > 0
    del view
    gc.collect()
    assert gpu.report.memory_bytes == 0


def test_exit_with_everything_alive(backend):
    code = f"""
        from tests.support import create, load, small_model
        gpu = create({backend.name!r})
        interpreter = load(small_model(), gpu)
        interpreter.invoke()
        view = load(small_model(), create({backend.name!r})).tensor(0)()
    """
    assert run_python(code).stderr == ""
