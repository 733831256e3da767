"""Mocked cards. Runs on one use meta tensors, which have sizes and no values, and are metered."""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from distkge import kernels
from distkge.kernels.gpu import tiles
from distkge.models import ComplEx
from distkge.options import JobOptions
from distkge.sampling.shape import BatchShape
from distkge.training import checkpoints, trainer
from distkge.training.defaults import choose
from distkge.training.plan import make_plan
from distkge.training.steps import autograd as step
from distkge.training.task import Task

META = torch.device("meta")
GB = 10**9
aten = torch.ops.aten


@contextmanager
def card(gigabytes, capability=(8, 6), count=1, reserved=0, allocated=0):
    """What torch says of a card. Its context has taken 0.4 GB already."""
    answers = {
        "is_available": True,
        "device_count": count,
        "set_device": None,
        "get_device_capability": capability,
        "mem_get_info": (int((gigabytes - 0.4) * GB) - reserved, gigabytes * GB),
        "memory_reserved": reserved,
        "memory_allocated": allocated,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, return_value=answer))
        yield


class Meter(TorchDispatchMode):
    """Counts the bytes alive on the card, its launches, and its copies to and from the host."""

    def __init__(self):
        super().__init__()
        self.alive = self.peak = self.kept = 0
        self.counts, self._seen = Counter(), set()

    def __torch_dispatch__(self, function, types, arguments=(), settings=None):
        settings = settings or {}
        if function.namespace == "distkge_gpu":  # look inside, where the copies are made
            with self:
                body = torch._library.custom_ops._maybe_get_opdef(function.name())._init_fn
                return body(*arguments, **settings)
        tensors = [x for x in tree_leaves(arguments) if torch.is_tensor(x)]
        from_card = any(x.is_meta for x in tensors)
        if from_card and function is aten._local_scalar_dense.default:
            self.counts["to host"] += 1
            return True if tensors[0].dtype == torch.bool else 1
        if function is aten._to_copy.default and settings.get("device") is not None:
            if from_card and settings["device"].type == "cpu":
                self.counts["to host"] += 1
                return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype)
            self.counts["to card"] += not from_card and settings["device"].type == "meta"
        elif function is aten.copy_.default and from_card and tensors[0].is_cpu:
            self.counts["to host"] += 1
            return tensors[0].zero_()
        elif from_card and any(x.is_cpu and x.dim() for x in tensors):  # indexes, or a copy
            self.counts["to card"] += 1
            arguments = tree_map_only(torch.Tensor, lambda x: x.to(META), arguments)
        result = function(*arguments, **settings)
        made = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta]
        self.counts["launches"] += (
            bool(made) and not function.is_view and "empty" not in str(function)
        )
        for storage in (x.untyped_storage() for x in made):
            if id(storage) not in self._seen:
                self._seen.add(id(storage))
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.alive + self.kept)
        return result

    def _free(self, key, size):
        self._seen.discard(key)
        self.alive -= size


@contextmanager
def metered(gigabytes, capability=(8, 6), steps=2):
    """Inside, distkge runs on a mocked card. An epoch is cut short, and its rows are saved as 0."""
    meter = Meter()
    blocks, call, close = (
        trainer.Trainer.blocks,
        step.AutogradStep.__call__,
        trainer.Trainer.__exit__,
    )

    def launch(kernel, programs, *arguments, **options):
        meter.counts["launches"] += 1

    def first_steps(self, *arguments):
        for block in islice(blocks(self, *arguments), 2):
            yield replace(block, edges=block.edges[:steps], batches=block.batches[:steps])

    def as_a_graph(self, batch):
        """A CUDA graph keeps the memory of its step for as long as it lives."""
        outer, meter.peak, meter.kept = meter.peak, 0, 0
        result = call(self, batch)
        meter.kept, meter.peak = meter.peak - meter.alive, max(outer, meter.peak)
        return result

    def closed(self, *error):
        meter.kept = 0
        close(self, *error)

    write = checkpoints.write_shard
    patches = [
        mock.patch("distkge.parallel.devices.pick_device", return_value=META),
        mock.patch("distkge.kernels.reference.update_rows", lambda *_: None),  # it needs values
        mock.patch.object(trainer.Trainer, "blocks", first_steps),
        mock.patch.object(trainer.Trainer, "__exit__", closed),
        mock.patch.object(step.AutogradStep, "__call__", as_a_graph),
        mock.patch.object(
            checkpoints, "write_shard", lambda *x: write(*x[:-1], torch.zeros(x[-1].shape))
        ),
    ]
    patches += [
        mock.patch(f"{tiles.__package__}.{module}.launch", launch)
        for module in ("distances", "messages", "ranking", "rows", "softmax")
    ]
    with card(gigabytes, capability), ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        with meter:
            yield meter


def plan_for(dataset, given, group, **job):
    """ComplEx's plan, with no tables made."""
    options = choose(given, ComplEx, dataset)
    shape = BatchShape.of(options, dataset.relations, group.size)
    sizes = dataset.entities, dataset.sizes["train"]
    task = Task(
        ComplEx(options.dim), options, shape, kernels.for_device(group.device), group, *sizes
    )
    return make_plan(dataset, task, JobOptions(**job))
