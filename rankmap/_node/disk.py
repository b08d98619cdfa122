"""The room in a scratch folder, and who else draws on it."""

import ctypes
import os
import re
import stat
import sys
import tempfile
from functools import lru_cache

from rankmap._core import files
from rankmap._core.errors import MemoryQueryError
from rankmap._core.records import MOST_BYTES, Kind, Reading

_NETWORK = re.compile(
    r"nfs4?|lustre|gpfs|beegfs|panfs|wekafs|ceph|cifs|smb3|afs|9p|dvs|pvfs2|gfs2|ocfs2|virtiofs"
    r"|fuse\.(?!fuse-overlayfs|squashfuse).*"
)
_IN_RAM = ("tmpfs", "ramfs", "devtmpfs")
_MAGIC_IN_RAM = (0x01021994, 0x858458F6)  # tmpfs and ramfs, from linux/magic.h
_REMARKS = {"network": " (a network file system)", "tmpfs": " (a tmpfs)", "disk": ""}


def read(scratch: str | None) -> Reading:
    try:
        folder = tempfile.gettempdir() if scratch is None else scratch
    except OSError as error:
        raise MemoryQueryError(
            f"The disk share can't be read: {error.strerror}.\nSet TMPDIR, or pass scratch=."
        ) from None
    try:
        status, space = os.stat(folder), os.statvfs(folder)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ValueError(
            f"scratch={folder!r} can't be used: {cause}.\nCreate the folder, or pass another."
        ) from None
    if not stat.S_ISDIR(status.st_mode):
        raise ValueError(f"scratch={folder!r} is not a folder.\nPass the folder that holds it.")
    total, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
    kind = _kind(status.st_dev, folder)
    if kind == "tmpfs" and not total:  # it has no size of its own, so only the host limits it
        total = free = MOST_BYTES
    source = folder + _REMARKS[kind]
    return Reading(f"disk {status.st_dev}", total, free, total - free, source, kind)


@lru_cache(maxsize=64)
def _kind(device: int, folder: str) -> Kind:
    number = f"{os.major(device)}:{os.minor(device)}"
    kinds = [mount.kind for mount in files.mounts() if mount.device == number]
    if any(map(_NETWORK.fullmatch, kinds)):
        return "network"
    in_ram = kinds[-1] in _IN_RAM if kinds else _magic_number(folder) in _MAGIC_IN_RAM
    return "tmpfs" if in_ram else "disk"


def _magic_number(folder: str) -> int:
    """The type that statfs gives, for where /proc is hidden. Python's statvfs leaves it out."""
    if sys.platform != "linux":
        return 0
    statfs, fields = ctypes.CDLL(None).statfs, (ctypes.c_ulong * 32)()
    statfs.argtypes = ctypes.c_char_p, ctypes.c_void_p
    return 0 if statfs(os.fsencode(folder), fields) else int(fields[0])
