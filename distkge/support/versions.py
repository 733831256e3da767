"""The releases that a result was made with."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

import distkge

LIBRARIES = ("torch", "triton", "numba", "llvmlite", "numpy", "pyarrow", "fsspec")


def versions() -> dict[str, str]:
    found = {"distkge": distkge.__version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
