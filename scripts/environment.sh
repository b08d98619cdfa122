# Sourced by the other scripts. They run from the top of the checkout, which is $root.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# environment FOLDER PIP-ARGUMENTS...: make a virtual environment, unless it is up to date.
environment() {
    local folder=$root/$1 wanted
    shift
    wanted=$(cd "$root" && { echo "$root $*"; cat setup.cfg tests/requirements*.txt; } | cksum)
    if [[ $(cat "$folder/installed" 2>/dev/null) != "$wanted" ]]; then
        echo "Setting up $folder" >&2
        "${PYTHON:-python3}" -m venv "$folder"
        (cd "$root" && "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@") >&2
        echo "$wanted" > "$folder/installed"
    fi
}

# Level Zero's real loader, under which the stand-in for Intel's driver runs.
level_zero() {
    local folder=$root/.venv-level-zero
    [[ -e $folder/lib/libze_loader.so.1 ]] && return
    if ! command -v micromamba > /dev/null; then
        echo "The tests of Intel's GPUs will fail: they need micromamba to install level-zero." >&2
        return
    fi
    echo "Setting up $folder" >&2
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "level-zero>=1.21" >&2
}

test_environment() {
    if ! command -v "${CC:-cc}" > /dev/null; then
        echo "The stand-in driver must be compiled, and ${CC:-cc} isn't installed. Install gcc." >&2
        exit 1
    fi
    environment .venv --editable ".[mpich,measure,models,plot]" --requirement tests/requirements.txt
    level_zero
}

cupy_environment() {
    environment .venv-cupy --editable ".[mpich,measure]" --requirement tests/requirements-cupy.txt
}
