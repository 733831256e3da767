"""The bytes of an epoch of Freebase86m on many GPUs, counted from the schedule, and their time.

python -m benchmarks.projection [--shrink 10]

The graph is generated with all its relations, and its entities and edges divided by `--shrink`.
"""

import argparse
import tempfile

from benchmarks.common import table
from distkge.data.dataset import Dataset
from distkge.data.sizes import PRESETS
from distkge.data.synthetic import generate
from distkge.models import ComplEx
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.training.forecast import PAYLOAD, Traffic
from distkge.training.unsaved import fresh_trainer

WHOLE = PRESETS["freebase86m"]
DIM, COUNTED_DIM = 100, 2  # the rows that travel are the same at any dim
WORK = {"dim": COUNTED_DIM, "negatives": 1000, "chunk_size": 1000, "regularization": 0}
NODE, EDGES = 8, 50_000  # GPUs in a node, and edges in a GPU's step
NVLINK, NETWORK = 450e9, PAYLOAD * 100e9 / 8  # bytes a second, for each GPU


def row(graph: Dataset, gpus: int) -> list[str]:
    options, job = {**WORK, "batch_size": EDGES * gpus}, JobOptions(device="cpu")
    with fresh_trainer(graph, ComplEx, options, job, Group()) as trainer:
        traffic = Traffic.of(graph, trainer, Group(nodes=tuple(x - x % NODE for x in range(gpus))))
    scale, edges = (DIM + 1) / (COUNTED_DIM + 1), WHOLE.edges / gpus
    sent, afar = scale * traffic.bytes, scale * traffic.between_nodes
    seconds = edges * max((sent - afar) / NVLINK, afar / NETWORK)
    gigabytes = (f"{x * edges / 1e9:.1f}" for x in (sent, afar))
    return [str(gpus), f"{sent:,.0f}", *gigabytes, f"{seconds:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=10)
    shrink = parser.parse_args().shrink
    with tempfile.TemporaryDirectory() as folder:
        graph = generate(folder, WHOLE.entities // shrink, WHOLE.relations, WHOLE.edges // shrink)
        header = "GPUs", "Bytes an edge", "GB from each GPU", "Of those, to other nodes", "Seconds"
        table(header, (row(graph, gpus) for gpus in (8, 64)))
