"""Hand-written kernels: numba on CPUs, Triton on GPUs, and their plain-torch twins."""

from importlib import import_module
from types import ModuleType

import torch


def for_device(device: torch.device, plain: bool = False) -> ModuleType:
    """A module with the functions of `reference`. Triton is imported only for a GPU."""
    name = "reference" if plain else "cpu" if device.type == "cpu" else "gpu"
    return import_module(f"distkge.kernels.{name}")
