"""A stand-in for the adb server, whose devices run their commands on this machine."""

import socketserver
import struct
import subprocess
from pathlib import Path


class AdbServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.states = {}  # by serial
        self.unplugged_at = {}  # part of the request at which that device goes


class _Connection(socketserver.StreamRequestHandler):
    def handle(self):
        request, states = self._request(), self.server.states
        if request == "host:version":
            return self._reply("0029")
        if request == "host:devices":
            return self._reply("".join(f"{serial}\t{state}\n" for serial, state in states.items()))
        serial = request.removeprefix("host:tport:serial:").removeprefix("host-serial:")
        serial = serial.removesuffix(":features")
        if states.get(serial) != "device":
            return self._reply("no such device", b"FAIL")
        if request.endswith(":features"):
            return self._reply("shell_v2")
        self.wfile.write(b"OKAY" + bytes(8))
        request = self._request()
        self.wfile.write(b"OKAY")
        if self.server.unplugged_at.get(serial, "\0") in request:
            del states[serial]
        elif request == "sync:":
            self._sync()
        else:
            done = subprocess.run(
                request.removeprefix("shell,v2:"), shell=True, capture_output=True
            )
            for kind, data in enumerate([done.stdout, done.stderr, bytes([done.returncode])], 1):
                self.wfile.write(struct.pack("<BI", kind, len(data)) + data)

    def _request(self):
        return self.rfile.read(int(self.rfile.read(4), 16)).decode()

    def _reply(self, text, status=b"OKAY"):
        self.wfile.write(status + f"{len(text):04x}{text}".encode())

    def _packet(self):
        kind, size = struct.unpack("<4sI", self.rfile.read(8))
        return kind, None if kind == b"DONE" else self.rfile.read(size)

    def _sync(self):
        kind, argument = self._packet()
        if kind == b"STAT":
            return self.wfile.write(b"STAT" + bytes(12))
        content = b"".join(data for _, data in iter(self._packet, (b"DONE", None)))
        Path(argument.decode().rpartition(",")[0]).write_bytes(content)
        self.wfile.write(b"OKAY" + bytes(4))
