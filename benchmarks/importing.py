"""Times `prepare` on a generated TSV file, and PyKEEN's loader on the same file.

    python benchmarks/importing.py --lines 2000000 --peer PATH/TO/PYKEEN/bin/python
    python benchmarks/importing.py --lines 100000000 --memory 2GB --repeats 1

Each runs in a new process, and only the call is timed: `prepare`, which also checksums the input,
holds out a split and writes the dataset, and `TriplesFactory.from_path`, which only loads.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RELATIONS = 500
LINES_PER_NAME = 5
STEP = 1_000_000

DISTKGE = """
from distkge.importing.options import ImportOptions
from distkge.importing.prepare import prepare
start = time.perf_counter()
dataset = prepare(sys.argv[1], sys.argv[2], ImportOptions(memory=sys.argv[3]))
entities, triples = dataset.entities, sum(dataset.sizes.values())
"""
PYKEEN = """
from pykeen.triples import TriplesFactory
start = time.perf_counter()
factory = TriplesFactory.from_path(sys.argv[1])
entities, triples = factory.num_entities, factory.num_triples
"""
MEASURED = """
import json, resource, sys, time
{}
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(json.dumps([seconds, peak, entities, triples]))
"""


def generate(file: Path, lines: int, prefix: str, quoted: bool) -> None:
    """Heads run through every name in a scattered order. Tails and relations are skewed."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    random = np.random.default_rng(0)
    names = random.permutation(lines // LINES_PER_NAME)
    quoting = "all_valid" if quoted else "none"
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style=quoting)
    with file.open("wb") as sink:
        for start in range(0, lines, STEP):
            count = min(STEP, lines - start)
            columns = [
                ("Q", names[np.arange(start, start + count) % len(names)]),
                ("P", (RELATIONS * random.random(count) ** 3).astype(np.int64)),
                ("Q", names[(len(names) * random.random(count) ** 3).astype(np.int64)]),
            ]
            text = [
                pc.binary_join_element_wise(prefix + letter, pa.array(ids).cast(pa.string()), "")
                for letter, ids in columns
            ]
            csv.write_csv(pa.table(text, names=["head", "relation", "tail"]), sink, options)


def measure(python: str, code: str, *arguments: object) -> list[float]:
    command = [python, "-c", MEASURED.format(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lines", type=int, default=2_000_000)
    parser.add_argument("--prefix", default="wd:", help="the start of every name")
    parser.add_argument("--quoted", action="store_true", help="put every name in quotes")
    parser.add_argument("--memory", default="2GB")
    parser.add_argument("--peer", help="a Python interpreter that has pykeen")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    runs: dict[str, list[list[float]]] = {"distkge": []}
    with tempfile.TemporaryDirectory() as scratch:
        file, out = Path(scratch, "graph.tsv"), Path(scratch, "dataset")
        # In a process of its own, because a child inherits its parent's peak memory.
        writer = multiprocessing.Process(
            target=generate, args=(file, args.lines, args.prefix, args.quoted)
        )
        writer.start()
        writer.join()
        print(f"{args.lines:,} lines, {file.stat().st_size / 1e6:,.0f} MB", flush=True)
        for _ in range(args.repeats):
            runs["distkge"].append(measure(sys.executable, DISTKGE, file, out, args.memory))
            shutil.rmtree(out)
            if args.peer:
                runs.setdefault("PyKEEN", []).append(measure(args.peer, PYKEEN, file))

    medians = {name: statistics.median(run[0] for run in its) for name, its in runs.items()}
    for name, seconds in medians.items():
        _, peak, entities, triples = max(runs[name], key=lambda run: run[1])
        print(
            f"{name}: {seconds:.2f} s, {args.lines / seconds:,.0f} lines/s, "
            f"peak {peak / 1e9:.2f} GB, {entities:,} entities, {triples:,} triples"
        )
    if args.peer:
        print(f"distkge is {medians['PyKEEN'] / medians['distkge']:.1f} times as fast")


if __name__ == "__main__":
    main()
