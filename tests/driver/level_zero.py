"""A program's own use of Level Zero's core API, which tells a test what the driver really did."""

import ctypes
import struct
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cache


def _listed(function, *owner):
    count = c_uint32()
    assert function(*owner, byref(count), None) == 0
    handles = (c_void_p * count.value)()
    assert function(*owner, byref(count), handles) == 0
    return [c_void_p(handle) for handle in handles]


@cache
def _started():
    loader, context = ctypes.CDLL("libze_loader.so.1"), c_void_p()
    if loader.zeInit(1):
        return loader, context, []
    (driver,) = _listed(loader.zeDriverGet)
    assert loader.zeContextCreate(driver, struct.pack("i20x", 0xD), byref(context)) == 0
    return loader, context, _listed(loader.zeDeviceGet, driver)


def _properties(ordinal):
    loader, _, handles = _started()
    record = ctypes.create_string_buffer(struct.pack("i", 3), 368)
    assert loader.zeDeviceGetProperties(handles[ordinal], record) == 0
    return record.raw


def uuid(ordinal):
    return _properties(ordinal)[96:112]


def devices():
    """The bus and the tiles of each device."""
    records = map(_properties, range(len(_started()[2])))
    return [[each[104], [tile for tile in range(8) if each[36] >> tile & 1]] for each in records]


def allocate(ordinal, nbytes):
    """Whether the bytes fit. They are held until the process ends."""
    loader, context, handles = _started()
    sizes, block = (c_size_t(nbytes), c_size_t(0)), c_void_p()
    description = struct.pack("i20x", 0x15)
    return not loader.zeMemAllocDevice(context, description, *sizes, handles[ordinal], byref(block))
