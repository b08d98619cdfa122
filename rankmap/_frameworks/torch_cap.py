"""torch's cap in the environment, for a program that has yet to import it."""

import re
import shutil
from collections.abc import Mapping, Sequence
from glob import escape, glob
from importlib.util import find_spec
from os import path

from rankmap._core import files
from rankmap._frameworks.limits import Limit, fraction_of, number_in

_KEY = "per_process_memory_fraction"
_ENTRY = re.compile(rf"{_KEY}\s*:\s*([^,]*)")
_FIRST_RELEASE = (2, 10)  # earlier ones, and other GPUs' builds, refuse a key that they don't know
# torch reads only one of these, and which one depends on its build and release.
_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"


def exported(limits: Sequence[Limit], env: Mapping[str, str], program: str) -> dict[str, str]:
    if not _knows_the_key(_version_file(env, program)):
        return {}
    names = [name for name in _VARIABLES if name in env]
    if _VARIABLES[1] not in env:  # which every build reads first
        names.append(_VARIABLES[0])
    return {name: _capped(name, env.get(name, ""), fraction_of(limits)) for name in names}


def _capped(name: str, value: str, fraction: float) -> str:
    ours = f"{_KEY}:{fraction:.6f}"
    if not _ENTRY.search(value):
        return ",".join(filter(None, [value.rstrip(", "), ours]))
    return _ENTRY.sub(
        lambda own: own[0] if number_in(name, value, own[1]) <= fraction else ours, value
    )


def _version_file(env: Mapping[str, str], program: str) -> str:
    """That of the torch which the program is likeliest to import."""
    folders = [folder for folder in env.get("PYTHONPATH", "").split(":") if folder]
    if found := shutil.which(program):
        prefix = escape(path.dirname(path.dirname(path.abspath(found))))
        folders += sorted(glob(f"{prefix}/lib*/python3*/*-packages"))
    packages = [path.join(folder, "torch") for folder in folders]
    if spec := find_spec("torch"):
        packages += spec.submodule_search_locations or ()
    return next(filter(None, (files.read(f"{each}/version.py") for each in packages)), "")


def _knows_the_key(version_file: str) -> bool:
    release = re.search(r"^__version__ = .([0-9]{1,4})\.([0-9]{1,4})", version_file, re.M)
    is_for_gpus = re.search(r"^(cuda|hip)\b.* = ['\"]", version_file, re.M)
    return bool(release and is_for_gpus and (int(release[1]), int(release[2])) >= _FIRST_RELEASE)
