import sysconfig
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def nvidia_wheels(monkeypatch):
    """This CuPy finds NVIDIA's library wheels only through the loader's path."""
    folders = Path(sysconfig.get_path("purelib"), "nvidia").glob("*/lib")
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(map(str, folders)))
