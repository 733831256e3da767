"""Picks this rank's device, once it has shown that it can run what training will ask of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from distkge import kernels
from distkge.options import JobOptions
from distkge.parallel.group import CPU
from distkge.support.console import say_once
from distkge.support.errors import UserError, summary
from distkge.support.jit import is_forked

OLDEST_FOR_TRITON = (7, 0)  # for older cards its compiler may end the process


@contextmanager
def working_on(job: JobOptions, threads: int | None, local_rank: int) -> Iterator[torch.device]:
    """Pick a device, and set torch up for our work. The caller's settings come back afterwards."""
    with ExitStack() as stack:
        if is_forked():
            threads = 1
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if torch.get_default_device() != CPU:
            stack.enter_context(CPU)
        device = pick_device(job.device, job.plain, local_rank)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if device.type != "meta" and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        yield device


def is_as_needed() -> bool:
    """Whether `working_on` would change nothing, for work on a CPU with the caller's threads."""
    is_changed = torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled()
    return not (is_forked() or is_changed) and torch.empty(0).is_cpu


def pick_device(choice: str, plain: bool = False, local_rank: int = 0) -> torch.device:
    """A card that cannot be used is an error with `cuda`. With `auto`, the CPU takes its place."""
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return CPU
    if not torch.cuda.is_available():
        raise UserError("--device cuda: torch sees no GPU here; use --device cpu")
    device = own_card(local_rank)
    if fault := probe(device, plain):
        if choice == "cuda":
            raise UserError(f"--device cuda: {fault}")
        say_once(f"using the CPU, because {fault}")
        return CPU
    return device


def own_card(local_rank: int) -> torch.device:
    return torch.device("cuda", local_rank % torch.cuda.device_count())


@cache
def probe(device: torch.device, plain: bool) -> str | None:
    """Why a card cannot run one torch operation and, unless `plain`, one kernel; None if it can."""
    try:
        scores = torch.arange(4, dtype=torch.float32, device=device)[None] + 1
        if scores.sum().item() != 10:
            return f"torch adds wrongly on {device}"
    except Exception as error:  # the kind depends on the driver and on torch's build
        return f"torch cannot run on {device} ({summary(error)}); install a build for this card"
    if plain:
        return None
    try:
        if (found := torch.cuda.get_device_capability(device)) < OLDEST_FOR_TRITON:
            raise RuntimeError("Triton does not support sm_{}{}".format(*found))
        rows = scores.new_zeros(1, dtype=torch.int64)
        counts = kernels.for_device(device).count_higher(scores, rows, scores[:, 1])
        if counts.tolist() != [[2, 1, 0]]:
            raise RuntimeError("a kernel gave a wrong result")
    except Exception as error:  # Triton's are as various
        return f"our kernels cannot run on {device} ({summary(error)}); --plain does without them"
    return None


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed this device's generator. `torch.manual_seed` would also seed the other cards."""
    (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(seed)


@contextmanager
def tf32() -> Iterator[None]:
    """Let cards multiply float32 matrices in TF32, and then put the caller's settings back.

    torch has an older and a newer switch. The older sets both, which torch.compile needs, but it
    cannot be read once the newer alone has been set.
    """
    switches = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    newer = [switch.fp32_precision for switch in switches]
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "highest"
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, before in zip(switches, newer, strict=True):
            switch.fp32_precision = before
