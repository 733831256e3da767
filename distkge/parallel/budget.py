"""The memory that a worker may use on its device, and the part of it that holds no tensors."""

import torch
from tqdm import tqdm

from distkge.parallel.group import Group
from distkge.support.declare import parse_size
from distkge.support.machine import free_memory

USABLE = 0.9  # of the free memory, by default: the rest allows for the allocator's gaps
HOST_OVERHEAD = 600_000_000  # Python, torch and numba
CARD_OVERHEAD = 700_000_000  # the CUDA context, loaded kernels and cuBLAS's workspaces
NCCL_OVERHEAD = 800_000_000
# A workspace bounds the blocks that a step or a ranking is cut into. The largest that fits is used.
HOST_WORKSPACES = (1 << 28, 1 << 26)
CARD_WORKSPACES = (1 << 32, 1 << 30, 1 << 28)


def budget(memory: str | None, group: Group) -> int:
    """Collective: `--memory`, or else a worker's share of what is free; the least of any worker."""
    if memory:
        mine = parse_size(memory)
    elif group.device.type == "cpu":
        mine = int(USABLE * free_memory() / group.local_size)
    else:
        device = group.device
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        mine = int(USABLE * (torch.cuda.mem_get_info(device)[0] / sharing(group) + cached))
    return -group.max(-mine)


def share(memory: str | None, group: Group) -> str:
    """Collective: the budget as a `--memory`, for work that each worker then does alone."""
    return memory or f"{budget(None, group) // 1000}kB"


def sharing(group: Group) -> int:
    """The most ranks that use one card."""
    return 1 if group.device.type == "cpu" else -(-group.local_size // torch.cuda.device_count())


def overhead(group: Group) -> int:
    if group.device.type == "cpu":
        return HOST_OVERHEAD
    return CARD_OVERHEAD + NCCL_OVERHEAD * bool(group.nccl)


def workspaces(device: torch.device) -> tuple[int, ...]:
    return HOST_WORKSPACES if device.type == "cpu" else CARD_WORKSPACES


def size(count: float) -> str:
    """Bytes, as people read them."""
    return tqdm.format_sizeof(count, "B") if count else "0B"
