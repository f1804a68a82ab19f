"""The bundle's __main__.py, which runs the smoke check on the device and leaves nothing there."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from importlib.util import find_spec


def main() -> int:
    if not find_spec("numpy") or not (find_spec("ai_edge_litert") or find_spec("tflite_runtime")):
        sys.exit(f"{sys.executable} needs numpy, and ai-edge-litert or tflite-runtime")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[0]) as bundle:
        bundle.extractall(folder)
        job = json.loads(bundle.read("job.json"))
        # adb's shell has no home that Termux can write, nor Termux's programs on its path.
        path = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
        own = {"PATH": os.pathsep.join(path), "TMPDIR": folder, "XDG_CACHE_HOME": folder}
        own["PYTHONPATH"] = os.path.join(folder, "packages")
        command = [sys.executable, "-m", "delegate", "smoke", "--json", *job["arguments"]]
        return subprocess.call(command, cwd=folder, env={**os.environ, **own, **job["environment"]})


if __name__ == "__main__":
    sys.exit(main())
