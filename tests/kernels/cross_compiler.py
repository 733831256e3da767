"""Compile, for a GPU that is not here, exactly the kernels that a call would launch."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from distkge.kernels.gpu import products


@contextmanager
def compiling_for(capability):
    """Launches inside compile and do not run. Yields the list that collects the binaries."""
    binaries, run = [], jit.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binaries.append(run(kernel, *arguments, warmup=True, **options))

    card = SimpleNamespace(
        get_current_device=lambda: f"absent sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=card)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        mock.patch.object(products, "has_bfloat16", lambda device: capability >= 80),
    ):
        yield binaries
