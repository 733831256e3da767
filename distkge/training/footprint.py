"""How a step is cut up to fit a workspace, and the memory that it then takes on the device."""

import math
from dataclasses import dataclass

import torch

from distkge import kernels
from distkge.models import Model
from distkge.options import TrainOptions
from distkge.sampling.shape import Shape
from distkge.training.contest import floats_per_score

CPU_SLICE_FLOATS = 1 << 20  # a CPU takes a batch a few chunks at a time, to stay in its caches
CARD_PADDING = 32  # the rows that a card's kernels add to a group of queries or of candidates
SPLIT_SUMS = 3 * 512 * 64  # vectors that the fused softmax may hold when it splits a long sum


@dataclass(frozen=True)
class Footprint:
    chunks: int  # that are differentiated at once
    block: int  # rows that a softmax over all entities scores at once
    bytes: int

    @classmethod
    def of(
        cls,
        shape: Shape,
        model: Model,
        options: TrainOptions,
        device: torch.device,
        plain: bool,
        workspace: int,
        workers: int,
        resident: int,
    ) -> "Footprint":
        """`resident` is the rows that a worker holds, which a softmax over all entities scores."""
        dim, width, is_cpu = model.dim, model.relation_width, device.type == "cpu"
        per_score = floats_per_score(model, options, kernels.for_device(device, plain), device)
        groups = shape.tiles if model.transforms else 1
        padding = 0 if is_cpu or plain else CARD_PADDING

        def per_candidate(sets: int, queries: int) -> float:
            """For `sets` of `queries` that each see the candidate in their own way."""
            return sets * (
                6 * dim * model.transforms + per_score * queries + 2 * padding * bool(per_score)
            )

        # Of one chunk: its rows, and all that is made from them on the way to their gradients.
        entities = 2 * (shape.chunk_size + shape.negatives) * dim
        relations = math.prod(shape.relation_ids[1:]) * width
        scored = 2 * shape.negatives * per_candidate(groups, shape.chunk_size // groups)
        between = 10 * shape.chunk_size * dim + 2 * entities + 5 * relations
        between += 4 * groups * padding * dim
        per_chunk = (between + scored) * (1 + shape.with_cells)

        chunks = int(workspace / 4 / per_chunk)
        if is_cpu:
            cached = 2 * (shape.chunk_size + groups * shape.negatives) * dim
            chunks = min(chunks, CPU_SLICE_FLOATS // (cached + shape.chunk_size * shape.negatives))
        chunks = shape.chunks if shape.with_all_relations else min(shape.chunks, max(1, chunks))
        floats = chunks * per_chunk + 2 * shape.chunks * (entities + relations)
        floats += 5 * shape.with_all_relations * shape.relation_rows * (2 * shape.edges + width)
        if not per_score:
            floats += (
                min(SPLIT_SUMS, 6 * shape.edges * ((shape.negatives or resident) // 1024)) * dim
            )
        block = 0
        if not shape.negatives:
            sets = 2 * workers * groups if model.transforms else 1
            each = per_candidate(sets, 2 * workers * shape.edges // sets) + 3 * dim
            block = min(resident, max(1, int(workspace / 4 / each)))
            floats += block * each + 4 * resident * dim + (workers - 1) * between
        return cls(chunks, block, 4 * int(floats))
