"""One self-contained HTML page about a run. It has no scripts, and loads nothing."""

import math
from collections import Counter
from html import escape
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from distkge.data.patterns import find_patterns
from distkge.inference.evaluation import BREAKDOWNS, evaluate, ranked
from distkge.inference.loaded import Loaded
from distkge.inference.ranking import quick_test_size, triples_to_rank
from distkge.outputs import charts
from distkge.parallel.group import Group
from distkge.store.run import RunFolder
from distkge.support.errors import UserError
from distkge.support.storage import Location, PathLike
from distkge.tables.reader import look_up

MOST_ROWS = 300
MOST_BARS, EXAMPLES, POINTS = 20, 6, 2000
LEAST_TIME = 0.001  # of all phases, for a bar
MOST_ANGLES = 24  # relations whose angles are drawn
START = b"<!doctype html><html lang=en><meta charset=utf-8><meta name=generator content=distkge>"
HEAD = """
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<meta name=viewport content="width=device-width">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 940px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em }
h1, td, figcaption { overflow-wrap: anywhere }
table { border-collapse: collapse; margin: .8em 0 }
th, td { padding: 3px 10px; border-bottom: 1px solid #8884; text-align: left }
.n { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
figure { display: inline-block; max-width: 100%; margin: 0 14px 14px 0; vertical-align: bottom }
figcaption { font-weight: 600; font-size: 13px }
svg { fill: #3b78c4 }
text { fill: currentColor; font-size: 11px }
polyline { fill: none; stroke: #3b78c4; stroke-width: 2 }
.grid { stroke: #8884 }
</style>
"""


def write_report(run: RunFolder, loaded: Loaded, out: PathLike | None) -> str:
    file = run.folder / "report.html" if out is None else Location.of(out)
    if file.exists() and (file.children() or file.fs.cat_file(file.path, 0, len(START)) != START):
        raise UserError(f"{file} exists, and is not a distkge report; choose another --out")
    info, name = run.info(), run.folder.path.rpartition("/")[2]
    summary = (
        f"{run.options.model} of dimension {run.options.dim}, on {info['entities']:,} entities,"
        f" {info['relations']:,} relations and {info['train']:,} edges."
        f" The model is that of epoch {run.snapshot['epoch']} of {info['epochs_done']}."
    )
    options = [(k.replace("_", "-"), str(v)) for k, v in vars(run.options).items() if v is not None]
    sections = {
        "Training": _training(run.metrics()),
        **_scores(run, loaded),
        "Example predictions": _examples(run, loaded),
        "Embeddings": _embeddings(loaded),
        "Patterns in the graph": _patterns(run),
        "Angles": _angles(run) if loaded.scorer.model.has_angles else "",
        "Options": charts.table(("option", "value"), options),
    }
    body = "".join(f"<h2>{escape(title)}</h2>{html}" for title, html in sections.items() if html)
    title = escape(f"distkge: {name}")
    page = f"{HEAD}<title>{title}</title><h1>{title}</h1>{_text(summary)}{body}</html>\n"
    file.clear_drafts()
    file.write(START + page.encode())
    return str(file)


def _text(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _training(metrics: list[dict[str, Any]]) -> str:
    titles = {"loss": "Loss", "valid_mrr": "Validation MRR"}
    curves = {k: [(line["epoch"], line[k]) for line in metrics if k in line] for k in titles}
    html = "".join(charts.curve(titles[k], points) for k, points in curves.items() if points[1:])
    seconds = sum((Counter(line["phases"]) for line in metrics), Counter[str]())
    if seconds:
        html += charts.bars(
            "Where rank 0's time went",
            {k: v for k, v in seconds.most_common() if v >= LEAST_TIME * seconds.total()},
        )
        html += _text("Reading and sampling run on threads of their own, beside the other phases.")
    return html


def _scores(run: RunFolder, loaded: Loaded) -> dict[str, str]:
    split = "test" if run.dataset.sizes["test"] else "valid"
    triples, _ = triples_to_rank(run, split, quick_test_size(run.options, run.dataset))
    if not len(triples):
        return {"Scores": _text("The graph has no held-out triples, and so no scores.")}
    ranks = ranked(loaded.graph, loaded.scorer, triples, typed=False)
    found = evaluate(loaded.graph, *ranks, BREAKDOWNS, baseline=True)

    def margin(scores: dict[str, Any]) -> float:
        return 2 * scores["standard_error"]["mrr"]

    def table(title: str, groups: dict[str, Any]) -> str:
        """A lone group would only repeat the whole."""
        rows = [
            (
                name,
                s["triples"],
                s["mrr"],
                margin(s),
                s["hits@1"],
                s["hits@10"],
                s["baseline"]["mrr"],
            )
            for name, s in groups.items()
        ]
        header = title, "triples", "MRR", "±", "hits@1", "hits@10", "popularity's MRR"
        return _capped(header, rows) * (len(rows) > 1)

    protocol = f"Filtered ranks among all entities, on {len(triples):,} {split} triples."
    sides = {f"{side}s": scores for side, scores in found["by_side"].items()}
    overall = table("predicting", {"both sides": found, **sides})
    if len(found["by_kind"]) < len(relations := found["by_relation"]):
        overall += table("kind", found["by_kind"])
    bars = [(k, s["mrr"], margin(s), s["baseline"]["mrr"]) for k, s in relations.items()]
    picture = charts.intervals(
        "MRR of the largest relations (●), and popularity's (○)", bars[:MOST_BARS]
    )
    return {
        "Scores": _text(f"{protocol} ± is two standard errors.") + overall,
        "Scores by relation": (picture + table("relation", relations)) * (len(relations) > 1),
    }


def _examples(run: RunFolder, loaded: Loaded) -> str:
    """For a held-out head of each of the largest relations."""
    graph = loaded.graph
    triples, _ = triples_to_rank(run, "test" if run.dataset.sizes["test"] else "train", 1000)
    _, firsts, counts = np.unique(triples[:, 1], return_index=True, return_counts=True)
    queries = triples[firsts[np.argsort(-counts, kind="stable")[:EXAMPLES]], :2]
    found = loaded.answers(queries, min(3, graph.entities), False, None, bool(graph.types))

    def shown(ids: np.ndarray) -> str:
        return "  ·  ".join(row.get("label") or row["name"] for row in graph.names.describe(ids))

    rows = [
        (shown(query[:1]), graph.names.relations[query[1]], shown(ids))
        for query, (ids, _) in zip(queries, found, strict=True)
    ]
    return charts.table(("head", "relation", "the best tails that the graph lacks"), rows)


def _embeddings(loaded: Loaded) -> str:
    """A sample of each of the largest types, along the two main axes of their directions."""
    graph, random = loaded.graph, np.random.default_rng(0)
    groups = {"entities": np.arange(graph.entities)}
    if graph.types:
        largest = np.argsort(-np.bincount(graph.type_codes), kind="stable")[: len(charts.COLOURS)]
        groups = {graph.types[code]: np.flatnonzero(graph.type_codes == code) for code in largest}
    samples = [random.permutation(ids)[: POINTS // len(groups)] for ids in groups.values()]
    rows = look_up(loaded.scorer.entities, np.concatenate(samples), loaded.scorer.group).cpu()
    if min(rows.shape) < 3:
        return ""
    rows = normalize(rows) - normalize(rows).mean(0)
    points = (rows @ torch.linalg.svd(rows, full_matrices=False).Vh[:2].T).numpy()
    points = (points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-12)
    parts = np.split(points, np.cumsum([*map(len, samples)])[:-1])
    drawn = {name: part.tolist() for name, part in zip(groups, parts, strict=True)}
    return charts.scatter(f"{len(rows):,} entities, on their two principal components", drawn)


def _patterns(run: RunFolder) -> str:
    report = find_patterns(run.dataset, blocks=4)  # enough for the best-supported
    shown: Counter[str] = Counter()
    rows = []
    # Most relations are antisymmetric, and between two types all are.
    patterns = [found for found in report.patterns if found["pattern"] != "antisymmetry"]
    for found in patterns:
        shown[found["pattern"]] += 1
        if shown[found["pattern"]] <= 10:
            names = "  ·  ".join(found["relations"])
            rows.append((found["pattern"], names, found["support"], float(found["confidence"])))
    note = (
        f"The best-supported symmetries, inversions and compositions, of {len(patterns):,} in all."
    )
    note += " They are estimated from a sample." * report.sampled
    if report.given_away:
        note += f" A mirror or an inverse gives away {report.given_away:.1%} of the test split."
    table = charts.table(("pattern", "relations", "support", "confidence"), rows)
    return (_text(note) + table) * bool(rows)


def _angles(run: RunFolder) -> str:
    rows = run.dataset.relation_rows
    ids = np.argsort(-rows["edges"].to_numpy(), kind="stable")[:MOST_ANGLES]
    wrapped = (look_up(run.rows("relations"), ids, Group()).double() + math.pi) % math.tau
    figures = [
        charts.angles(rows["name"][i].as_py(), np.histogram(one, 25, (0, math.tau))[0].tolist())
        for i, one in zip(ids, wrapped.numpy(), strict=True)
    ]
    note = "The rotations of the most frequent relations. A symmetric one has them near 0 and ±π."
    return _text(note) + "".join(figures)


def _capped(header: tuple[str, ...], rows: list[Any]) -> str:
    more = len(rows) - MOST_ROWS
    return charts.table(header, rows[:MOST_ROWS]) + _text(f"And {more:,} more.") * (more > 0)
