"""TFLite's C API through ctypes, as a program that knows nothing of us would call it."""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

REPORTER = CFUNCTYPE(None, c_void_p, c_char_p, c_void_p)
POINTERS = ("Create", "Copy", "Reporter", "FromFile", "Tensor", "Runner", "Data", "Indices")
TEXTS = ("Name", "Key", "Version")


class Raw(NamedTuple):
    """A tensor's value, for a process that has no NumPy."""

    shape: tuple
    content: bytes
    type: int | None = None

    @classmethod
    def of(cls, value):
        return cls(value.shape, value.tobytes())

    def array(self):
        import numpy as np

        from delegate.graph.codes import RUNTIME_TYPES

        return np.frombuffer(self.content, RUNTIME_TYPES[self.type]).reshape(self.shape).copy()


class CApi:
    """Its attributes are the functions, less the `TfLite` at the start of their names."""

    def __init__(self, path):
        self.library, self.errors = ctypes.CDLL(str(path)), []
        self.reporter = REPORTER(self._report)

    def __getattr__(self, name):
        function = self.library[f"TfLite{name}"]
        is_pointer = name.endswith(POINTERS) and not name.endswith(
            ("ResizeInputTensor", "ForTensor")
        )
        function.restype = c_void_p if is_pointer else c_char_p if name.endswith(TEXTS) else c_int

        def call(*arguments):
            result = function(*arguments)
            return c_void_p(result) if is_pointer else result

        return call

    def _report(self, _user_data, form, arguments):
        text = ctypes.create_string_buffer(1024)
        ctypes.CDLL(None).vsnprintf(text, c_size_t(len(text)), form, c_void_p(arguments))
        self.errors.append(text.value.decode())

    def check(self, is_done):
        if not is_done:
            raise RuntimeError(self.errors.pop() if self.errors else "it failed")


class Interpreter:
    def __init__(self, api, content, threads=1, delegate=None, may_cancel=False):
        self.api, self._content = api, content
        model = api.ModelCreateWithErrorReporter(
            content, c_size_t(len(content)), api.reporter, None
        )
        api.check(model)
        if options := api.InterpreterOptionsCreate():
            api.InterpreterOptionsSetNumThreads(options, threads)
            api.InterpreterOptionsAddDelegate(options, delegate)
            api.InterpreterOptionsEnableCancellation(options, may_cancel)
        self.handle = options and api.InterpreterCreate(model, options)
        api.InterpreterOptionsDelete(options)
        api.ModelDelete(model)  # the interpreter keeps it
        api.check(self.handle)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.api.InterpreterDelete(self.handle)

    def ask(self, inputs):
        return [each.array() for each in self.ask_raw([*map(Raw.of, inputs)])]

    def ask_raw(self, inputs):
        api, handle = self.api, self.handle
        for at, value in enumerate(inputs):
            api.check(not api.InterpreterResizeInputTensor(handle, at, *dims_of(value)))
        api.check(not api.InterpreterAllocateTensors(handle))
        for at, value in enumerate(inputs):
            self._write(api.InterpreterGetInputTensor(handle, at), value)
        api.check(not api.InterpreterInvoke(handle))
        positions = range(api.InterpreterGetOutputTensorCount(handle))
        return [self._read(api.InterpreterGetOutputTensor(handle, at)) for at in positions]

    def write(self, tensor, value):
        self._write(tensor, Raw.of(value))

    def read(self, tensor):
        return self._read(tensor).array()

    def _write(self, tensor, raw):
        assert not self.api.TensorCopyFromBuffer(tensor, raw.content, c_size_t(len(raw.content)))

    def _read(self, tensor):
        api = self.api
        shape = [api.TensorDim(tensor, axis) for axis in range(api.TensorNumDims(tensor))]
        content = ctypes.create_string_buffer(api.TensorByteSize(tensor))
        assert not api.TensorCopyToBuffer(tensor, content, c_size_t(len(content)))
        return Raw(tuple(shape), content.raw, api.TensorType(tensor))


def dims_of(value):
    return (c_int * len(value.shape))(*value.shape), len(value.shape)
