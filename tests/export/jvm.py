"""A JVM in this process, so that the stock interpreter can take the delegates that Java makes."""

import ctypes
import shutil
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_void_p
from pathlib import Path

JNI_VERSION = 0x10008
FIND_CLASS, EXCEPTION_OCCURRED = 6, 15
GET_STATIC_METHOD, CALL_STATIC, NEW_STRING, GET_STRING = 113, 116, 167, 169


class _Arguments(ctypes.Structure):
    _fields_ = (("version", c_int), ("count", c_int), ("options", c_void_p), ("lenient", c_int))


class Jvm:
    """Calling it calls Probe.call."""

    def __init__(self, *options):
        home = Path(shutil.which("javac")).resolve().parents[1]
        pairs = (c_char_p * (2 * len(options)))(*(x for y in options for x in (y.encode(), None)))
        arguments, self._env = (
            _Arguments(JNI_VERSION, len(options), ctypes.addressof(pairs)),
            c_void_p(),
        )
        create = ctypes.CDLL(str(home / "lib/server/libjvm.so")).JNI_CreateJavaVM
        assert not create(byref(c_void_p()), byref(self._env), byref(arguments))
        self._class = self._call(FIND_CLASS, b"Probe")
        signature = b"(Ljava/lang/String;)Ljava/lang/String;"
        self._method = self._call(GET_STATIC_METHOD, self._class, b"call", signature)

    def _call(self, number, *arguments):
        table = ctypes.cast(self._env, POINTER(POINTER(c_void_p)))[0]
        function = CFUNCTYPE(c_void_p, *[c_void_p] * (1 + len(arguments)))(table[number])
        return function(self._env, *arguments)

    def __call__(self, *words):
        text = c_void_p(self._call(NEW_STRING, "\n".join(map(str, words)).encode()))
        answer = self._call(CALL_STATIC, self._class, self._method, byref(text))
        assert not self._call(EXCEPTION_OCCURRED)
        return ctypes.string_at(self._call(GET_STRING, answer, None)).decode()


class JavaDelegate:
    def __init__(self, jvm, *options):
        self._address = int(jvm("create", *options))

    def _get_native_delegate_pointer(self):
        return self._address
