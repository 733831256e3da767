"""Time PyKEEN's own training loop: RotatE with the self-adversarial loss.

It trains on a random part of the edges, with the tables of the whole graph. PyKEEN shares no
negatives, so each edge gets twice --negatives of its own: as many scores as distkge computes.
Its RotatE takes the L2 norm, not the sum of moduli. Set-up and two first batches are not timed.
"""

import json
import time
from importlib.metadata import version
from typing import Any

import torch
from pykeen.losses import NSSALoss
from pykeen.models import RotatE
from pykeen.training import SLCWATrainingLoop, TrainingCallback
from pykeen.triples import CoreTriplesFactory
from splits import read_graph, workload_parser

WARM_UP = 2


class BatchTimer(TrainingCallback):
    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def post_batch(self, epoch: int, batch: Any, **kwargs: Any) -> None:
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        self.ends.append(time.perf_counter())


def main() -> None:
    parser = workload_parser(__doc__, dim=400, batch_size=1024, negatives=64)
    parser.add_argument("--batches", type=int, default=8, help="how many to time")
    parser.add_argument("--sub-batch-size", type=int, help="default: 128 on a CPU, else the batch")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    graph = read_graph(args.data)
    train = torch.from_numpy(graph.splits["train"])
    drawn = train[torch.randint(len(train), ((WARM_UP + args.batches) * args.batch_size,))]
    triples = CoreTriplesFactory(drawn, graph.entities, graph.relations)
    model = RotatE(
        triples_factory=triples,
        embedding_dim=args.dim // 2,  # complex numbers
        loss=NSSALoss(margin=9.0, adversarial_temperature=1.0),
        random_seed=0,
    ).to(args.device)
    loop = SLCWATrainingLoop(
        model=model,
        triples_factory=triples,
        optimizer=torch.optim.Adagrad(model.get_grad_params(), lr=0.1),
        negative_sampler="basic",
        negative_sampler_kwargs={"num_negs_per_pos": 2 * args.negatives},
        automatic_memory_optimization=False,
    )
    # On a CPU, gathering a batch's gradient in pieces more than doubles its speed.
    pieces = min(128, args.batch_size) if args.device == "cpu" else args.batch_size
    timer = BatchTimer()
    (loss,) = loop.train(
        triples,
        num_epochs=1,
        batch_size=args.batch_size,
        sub_batch_size=args.sub_batch_size or pieces,
        callbacks=timer,
        use_tqdm=False,
        pin_memory=args.device != "cpu",
    )
    speed = args.batches * args.batch_size / (timer.ends[-1] - timer.ends[-1 - args.batches])
    result = {
        "system": "PyKEEN",
        "version": version("pykeen"),
        "edges_per_second": speed,
        "scored_triples_per_second": speed * (1 + 2 * args.negatives),
        "loss": loss,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
