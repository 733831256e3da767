"""The bytes that a worker sends in an epoch: the formula, the counters, and a projection.

python -m benchmarks.traffic
"""

import tempfile

LINKS = {"NVLink (450 GB/s)": 450e9, "100 Gbit/s": 12.5e9}  # each way, for each GPU


def distinct(draws: float, among: float) -> float:
    return among * (1 - (1 - 1 / among) ** draws)


def bytes_per_epoch(
    *,
    workers: int,
    entities: int,
    relations: int,
    steps: float,
    negatives: float,
    relation_uses: float,
    dim: int,
    state: int,
) -> dict[str, float]:
    """`negatives` and `relation_uses` are those of a worker in a step, over both sides."""
    fetched = steps * (workers - 1) / workers * (8 * dim + 4)  # an id, a row and its gradient
    return {
        "partitions": 4 * entities * (dim + state) * (workers > 1),
        "negatives": fetched * distinct(negatives, entities),
        "relations": fetched * distinct(relation_uses, relations),
    }


def large(workers: int, entities: int, relations: int, edges: int, batch: int) -> dict[str, float]:
    """ComplEx at dim 100, with 1,000 negatives a side for 1,000 edges, and row-wise Adagrad."""
    uses = 2 * batch / workers
    graph = {"workers": workers, "entities": entities, "relations": 2 * relations}
    step = {"steps": edges / batch, "negatives": uses, "relation_uses": uses}
    return bytes_per_epoch(**graph, **step, dim=100, state=1)


def main() -> None:
    from distkge.api import bench
    from distkge.data.sizes import PRESETS

    shape, batch = (400_000, 100, 2_000_000), 24_000
    options = {"dim": 100, "negatives": 1000, "chunk_size": 1000, "optimizer": "row-adagrad"}
    print("| Workers | Formula, MB | Counted, MB |\n|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for workers in 2, 4:
            job = {"batch_size": batch, "workers": workers, "device": "cpu", "epochs": 1}
            counted = bench(shape, folder, options | job)["bytes_sent_per_epoch"]
            formula = sum(large(workers, *shape, batch).values())
            print(f"| {workers} | {formula / 1e6:.0f} | {counted / 1e6:.0f} |")
    print(f"\n| GPUs | Partitions | Negatives | Relations | {' | '.join(LINKS)} |")
    print("|--:|--:|--:|--:|--:|--:|")
    for workers in 8, 64:
        parts = large(workers, *PRESETS["freebase86m"], 50_000 * workers)
        cells = [f"{size / 1e9:.1f} GB" for size in parts.values()]
        cells += [f"{sum(parts.values()) / rate:.2f} s" for rate in LINKS.values()]
        print(f"| {workers} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
