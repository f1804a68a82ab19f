#!/data/data/com.termux/files/usr/bin/sh
# Prepares Termux for the delegate. Run it in Termux: sh termux-setup.sh [WHEEL_OR_CLONE]
# With no argument it installs only what `python -m android` needs, which brings the rest itself.
set -eu
command -v pkg >/dev/null || { echo "run this inside Termux" >&2; exit 1; }
[ $# -eq 0 ] || [ -e "$1" ] || { echo "$1 does not exist" >&2; exit 1; }
pkg install -y python python-pip python-numpy python-tflite-runtime python-llvmlite python-pillow
# It copies the vendor's driver to where an app may load it. Many phones have none.
pkg install -y ocl-icd opencl-vendor-driver || echo "no OpenCL driver; OpenGL ES and the CPU remain"
if [ $# -gt 0 ]; then
  python -m pip install click flatbuffers platformdirs rich
  # PyPI's builds of the other dependencies are for glibc.
  python -m pip install --no-deps "$(realpath "$1")"
  python -m delegate devices
fi
