"""An arm64 Linux system under qemu, behind Android's own adbd."""
