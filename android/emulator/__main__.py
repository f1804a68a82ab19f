"""`python -m android.emulator ROOT -- COMMAND`: runs a command beside the emulated device."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from android.emulator import confinement

SERIAL = "127.0.0.1:5555"
START_SECONDS = 60
# When the first process of these namespaces ends, all that it started end too.
UNSHARE = "unshare --user --map-root-user --net --mount --pid --mount-proc --kill-child".split()
# For binfmt_misc: the start of a little-endian ELF program for AArch64, and the bits that count.
MAGIC = bytes.fromhex("7f454c46 020101 00 0000000000000000 0200 b700")
MASK = bytes.fromhex("ffffffff ffffff 00 ffffffffffffffff feff ffff")
# LiteRT crashes on another architecture's /proc/cpuinfo. This is a Cortex-A76's.
PROCESSOR = "cortex-a76"
CPUINFO = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def _mount(root: Path, scratch: Path) -> None:
    # This one belongs to the user namespace, so the machine's own formats are untouched.
    (formats := scratch / "formats").mkdir()
    _run("mount", "-t", "binfmt_misc", "none", formats)
    magic, mask = ("".join(f"\\x{byte:02x}" for byte in each) for each in (MAGIC, MASK))
    (formats / "register").write_text(f":arm64:M::{magic}:{mask}:{root / 'qemu'}:F")
    for folder in ("dev", "proc", "sys"):
        (root / folder).mkdir(exist_ok=True)
        _run("mount", "--rbind", f"/{folder}", root / folder)
    for folder in ("tmp", "data/local/tmp"):
        _run("mount", "-t", "tmpfs", "none", root / folder)
    (scratch / "cpuinfo").write_text("".join(map(CPUINFO.format, range(os.cpu_count() or 1))))
    _run("mount", "--bind", scratch / "cpuinfo", root / "proc/cpuinfo")


def _start(root: Path, log: Path) -> None:
    chroot = ["chroot", str(root), "/usr/bin/env", "-i", "PATH=/usr/bin:/bin:/usr/sbin:/sbin"]
    chroot.append(f"QEMU_CPU={PROCESSOR}")
    if not (root / "etc/ld.so.cache").exists():  # what installing its packages would have done
        _run(*chroot, "ldconfig")
    with log.open("w") as file:
        command = [*chroot, "/usr/lib/android-sdk/platform-tools/adbd"]
        daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    deadline = time.monotonic() + START_SECONDS
    while daemon.poll() is None and time.monotonic() < deadline:
        subprocess.run(["adb", "connect", SERIAL], capture_output=True)
        if not subprocess.run(["adb", "-s", SERIAL, "get-state"], capture_output=True).returncode:
            return
        time.sleep(0.5)
    raise click.ClickException(f"adbd did not start:\n{log.read_text()}")


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("root", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--inside", is_flag=True, hidden=True)
def main(root: Path, command: tuple[str, ...], inside: bool) -> None:
    """Starts the system that build.sh made in ROOT, and runs COMMAND with adb connected to it.

    Both see no network but loopback. The serial is in DELEGATE_TEST_SERIAL and ANDROID_SERIAL.
    It needs Linux 6.7 or later, with user namespaces allowed.
    """
    if not inside:
        again = [sys.executable, "-m", "android.emulator", "--inside", str(root), "--", *command]
        sys.exit(subprocess.call([*UNSHARE, *again]))
    confinement.refuse_vsock()
    if openings := confinement.openings():
        raise click.ClickException(f"adbd was not started, as it would be open on {openings}")
    _run("ip", "link", "set", "lo", "up")
    # The adb server is a new one, in this namespace, whichever the user's settings name.
    for name in [name for name in os.environ if name.startswith(("ADB_", "ANDROID_ADB_"))]:
        del os.environ[name]
    os.environ.update(ANDROID_SERIAL=SERIAL, ADB_USB="0", ADB_MDNS="0")
    os.environ.update(DELEGATE_TEST_SERIAL=SERIAL, DELEGATE_TEST_EMULATED=str(root))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _run("mount", "-t", "tmpfs", "none", scratch)
        _mount(root, Path(scratch))
        _start(root, Path(scratch, "adbd.log"))
        status = subprocess.call(command)
        _run("umount", "--lazy", scratch)
    sys.exit(status)


if __name__ == "__main__":
    main()
