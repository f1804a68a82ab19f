#!/bin/sh
# Unpacks an arm64 Debian into ROOT, with adbd, software drivers and two Pythons.
# Nothing in it is run or installed on this machine. Usage: build.sh ROOT [PYTHON]
set -eu
root=$1
python=${2:-python3}
command -v mmdebstrap >/dev/null || { echo "this needs: apt install mmdebstrap adb iproute2" >&2; exit 1; }
if [ -e "$root" ]; then echo "$root exists; remove it to build again" >&2; exit 1; fi
mkdir -p "$root.partial"
work=$(cd "$root.partial" && pwd)
trap 'rm -rf "$work"' EXIT

# Debian's adbd is in its backports, on whichever mirror mmdebstrap uses.
cat >"$work/backports.sh" <<'HOOK'
sed -n 's/ bookworm main/ bookworm-backports main/p' "$1/etc/apt/sources.list" \
  >"$1/etc/apt/sources.list.d/backports.list"
printf 'Package: adbd android-lib*\nPin: release n=bookworm-backports\nPin-Priority: 900\n' \
  >"$1/etc/apt/preferences.d/adbd"
HOOK
unpack() { # ARCHITECTURE PACKAGES FOLDER
  mmdebstrap --quiet --variant=extract --skip=check/qemu --architectures="$1" --include="$2" \
    --setup-hook="sh '$work/backports.sh' \"\$1\"" bookworm "$work/unpacked.tar"
  mkdir "$3"
  tar --extract --no-same-owner --exclude=./dev --file "$work/unpacked.tar" --directory "$3"
  rm "$work/unpacked.tar"
}
system=$work/system
unpack arm64 "adbd,coreutils,dash,libc-bin,python3,pocl-opencl-icd,ocl-icd-libopencl1,binutils,\
libgcc-12-dev,libegl1,libegl-mesa0,libgl1,libgles2,libgl1-mesa-dri" "$system"
unpack "$(dpkg --print-architecture)" qemu-user-static "$work/qemu"
cp "$work/qemu/usr/bin/qemu-aarch64-static" "$system/qemu"
mkdir -p "$system/dev" "$system/proc" "$system/tmp" "$system/data/local/tmp" "$system/system/bin"
ln -s /bin/dash "$system/system/bin/sh"
echo "root:x:0:0::/tmp:/bin/sh" >"$system/etc/passwd"

install() { # FOLDER REQUIREMENT...
  "$python" -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: --python-version 3.11 \
    --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_34_aarch64 --target "$@"
}
# A board's Python, with the compiled bindings.
install "$system/usr/lib/python3/dist-packages" ai-edge-litert llvmlite pyopencl moderngl==5.8.2
# One in Termux's place, with only what Termux packages.
termux=$system/data/data/com.termux/files/usr
install "$termux/lib/python3.11/site-packages" "numpy<2" tflite-runtime==2.14.0 llvmlite
mkdir "$termux/bin"
ln -s /usr/bin/python3 "$termux/bin/python3"
printf 'home = /usr/bin\ninclude-system-site-packages = false\n' >"$termux/pyvenv.cfg"
mv "$system" "$root"
