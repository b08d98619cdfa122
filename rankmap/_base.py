"""The packages that every call needs, imported in one order.

Two threads that entered them by different modules could each find the other's half imported. So
every public way in imports this first, and Python's lock on it makes the second thread wait.
"""

from rankmap import _device, _memory

__all__ = ["_device", "_memory"]
