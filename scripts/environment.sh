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

test_environment() {
    if ! command -v "${CC:-cc}" > /dev/null; then
        echo "The stand-in driver must be compiled, and ${CC:-cc} isn't installed. Install gcc." >&2
        exit 1
    fi
    environment .venv --editable ".[mpich,models,plot]" --requirement tests/requirements.txt
}
