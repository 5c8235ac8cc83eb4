# `./dev wheel`, which sources this file.

# The Debian packages whose code is compiled into ours. The shared libraries' are looked up.
header_packages=(libboost-dev libcli11-dev libdlpack-dev libeigen3-dev nlohmann-json3-dev)

# add_licenses UNPACKED_WHEEL
add_licenses() {
  local directory library package packages=("${header_packages[@]}")
  directory=$(echo "$1"/ulpgate-*.dist-info)/licenses
  mkdir -p "$directory"
  for library in "$1"/ulpgate.libs/*; do
    # auditwheel puts a hash before the extension.
    packages+=("$(dpkg-query -S "*/$(basename "$library" | sed -E 's/-[0-9a-f]{8}\.so/.so/')" | sed -n '1s/:.*//p')")
  done
  # libboost-dev only depends on the package with the headers; libstdc++6 has the notice of GCC's runtime.
  for package in "${packages[@]/#libboost-dev/$(dpkg-query -S /usr/include/boost/version.hpp | cut -d: -f1)}" libstdc++6; do
    cp -L "/usr/share/doc/$package/copyright" "$directory/$package.txt"
  done
  cp "$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"/pybind11-*.dist-info/licenses/LICENSE "$directory/pybind11.txt"
  # Debian's notices refer to these texts by path.
  grep -ohE '/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]' "$directory"/*.txt | sort -u | while read -r text; do
    [[ ! -f $text ]] || cp -L "$text" "$directory/"
  done
}

# Debian 12's is too old for auditwheel, so there it comes from a later release, with that one's C library.
need_patchelf() {
  need_packages patchelf
  local version root=$PWD/build-wheel/patchelf
  version=$(patchelf --version)
  sort --version-sort --check=quiet <<<"0.14.5"$'\n'"${version#* }" && return
  unpack_packages "$root" "$(dpkg --print-architecture)" "deb $debian forky main" patchelf
  local lib=$root/usr/lib/$(uname -m)-linux-gnu
  printf '#!/bin/sh\nexec "%s"/ld-linux* --library-path "%s" "%s" "$@"\n' "$lib" "$lib" "$root/usr/bin/patchelf" >"$root/patchelf"
  chmod +x "$root/patchelf"
  PATH=$root:$PATH
}

build_wheel() {
  need_compiler
  need_patchelf
  need_python auditwheel wheel scikit-build-core pybind11
  local staging=$PWD/build-wheel/staging
  rm -rf "$staging"
  "$venv/bin/pip" wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation --wheel-dir "$staging/plain" -Cbuild-dir=build-wheel .
  "$venv/bin/auditwheel" repair --wheel-dir "$staging/repaired" "$staging"/plain/*.whl 2>"$staging/auditwheel.log" || { cat "$staging/auditwheel.log" >&2; return 1; }
  "$venv/bin/wheel" unpack --dest "$staging/unpacked" "$staging"/repaired/*.whl >/dev/null
  add_licenses "$staging"/unpacked/*
  mkdir -p dist
  "$venv/bin/wheel" pack --dest-dir dist "$staging"/unpacked/*
}
