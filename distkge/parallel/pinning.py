"""Page-locks host memory, which a card copies faster. Where that is refused, work goes on."""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from distkge.support.console import say_once

REFUSED = "host memory cannot be locked here, so copies to the GPU are slower (see ulimit -l)"


def pinned(values: Tensor, device: torch.device) -> Tensor:
    """A locked copy of a small tensor, or else the tensor itself."""
    try:
        with torch.cuda.device(device):  # a new thread starts on the first GPU
            return values.pin_memory()
    except RuntimeError:
        say_once(REFUSED)
        return values


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy to a card on a stream of its own, beside the work that is queued there."""
    if device.type != "cuda":
        return values.to(device)
    compute, side = torch.cuda.current_stream(device), _upload_stream(device)
    with torch.cuda.stream(side):
        moved = pinned(values, device).to(device, non_blocking=True)
    compute.wait_stream(side)
    moved.record_stream(compute)
    return moved


@cache
def _upload_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device, priority=-1)  # no CUDA graph is captured on one of these


def pin_in_place(values: Tensor) -> bool:
    """Lock these very pages: torch's allocator would round up to a power of two."""
    if not int(torch.cuda.cudart().cudaHostRegister(values.data_ptr(), values.nbytes, 0)):
        return True
    with suppress(RuntimeError):  # CUDA keeps the error for the next launch to report
        torch.ones(1, device="cuda")
    say_once(REFUSED)
    return False


def unpin(values: Tensor) -> None:
    torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(values.data_ptr())))
