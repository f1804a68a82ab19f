"""Keeps adbd from being reached from outside.

It offers a root shell, with no authentication, on every interface and on vsock. A network
namespace hides the interfaces but not vsock, so a seccomp filter refuses that.
"""

import ctypes
import errno
import platform
import socket
import struct

# For each machine: seccomp's name for it, and the number of socket().
MACHINES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
IO_URING_SETUP = 425  # a ring could open sockets unseen
X32_CALLS = 0x40000000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2
LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
CALL, ARCHITECTURE, FIRST_ARGUMENT = 0, 4, 16  # offsets in seccomp_data
ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM


def refuse_vsock() -> None:
    """Forbids vsock sockets to this thread, and to every process that it starts."""
    architecture, socket_call = MACHINES[platform.machine()]
    # Each is an opcode, how many to skip if true and if false, and an operand.
    program = [
        (LOAD, 0, 0, ARCHITECTURE),
        (IF_EQUAL, 0, 7, architecture),
        (LOAD, 0, 0, CALL),
        (IF_AT_LEAST, 5, 0, X32_CALLS),
        (IF_EQUAL, 4, 0, IO_URING_SETUP),
        (IF_EQUAL, 0, 2, socket_call),
        (LOAD, 0, 0, FIRST_ARGUMENT),
        (IF_EQUAL, 1, 0, socket.AF_VSOCK),
        (RETURN, 0, 0, ALLOW),
        (RETURN, 0, 0, REFUSE),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
        PR_SET_SECCOMP, MODE_FILTER, ctypes.addressof(header), 0, 0
    ):
        raise OSError(ctypes.get_errno(), "the seccomp filter was refused")


def openings() -> list[str]:
    """The ways in which a server started now could be reached from outside."""
    found = [name for _, name in socket.if_nameindex() if name != "lo"]
    try:
        socket.socket(socket.AF_VSOCK).close()
    except PermissionError:
        return found
    except OSError:
        pass  # its module could still be loaded later
    return [*found, "vsock"]
