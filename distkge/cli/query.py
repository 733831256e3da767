"""The commands that use a trained run."""

import math
import sys
from typing import TYPE_CHECKING, Any

from distkge import api
from distkge.cli.flags import Parser, add_json, add_options, command, lines, show
from distkge.importing.options import READING, ImportOptions
from distkge.options import SCORING, JobOptions
from distkge.outputs.escaping import as_cell
from distkge.parallel.launch import is_launched
from distkge.support.console import say
from distkge.support.errors import UserError

if TYPE_CHECKING:
    from distkge.run import Run


def add_commands(commands: Any) -> None:
    parser = _on_run(commands, "eval", evaluate, reads=True)
    parser.add_argument("--split", choices=("test", "valid", "train"), help="(default: test)")
    parser.add_argument("--triples", metavar="FILE", help="rank these triples in place of a split")
    kinds = "relation", "side", "kind"
    parser.add_argument("--by", action="append", choices=kinds, help="a breakdown; may be repeated")
    parser.add_argument("--typed", action="store_true", help="rank among the relation's types")
    parser.add_argument("--baseline", action="store_true", help="also rank by popularity")
    parser.add_argument("--limit", type=int, metavar="N", help="rank a fixed sample of N triples")

    parser = _on_run(commands, "predict", predict, reads=True)
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--head", metavar="NAME", help="predict the tails of this head")
    asked.add_argument("--tail", metavar="NAME", help="predict the heads of this tail")
    asked.add_argument("--queries", metavar="FILE", help="triples with ? as their head or tail")
    parser.add_argument("--relation", metavar="NAME")
    _add_top(parser)
    parser.add_argument("--include-known", action="store_true", help="keep the known triples")
    parser.add_argument("--candidates", metavar="FILE", help="choose among these names, one a line")
    parser.add_argument("--any-type", action="store_true", help="not only the relation's types")

    parser = _on_run(commands, "score", score, reads=True)
    parser.add_argument("triples", metavar="TRIPLES", help="a file in any input format")
    parser.add_argument("--allow-unknown", action="store_true", help="give unknown names no score")

    parser = _on_run(commands, "neighbors", neighbors)
    parser.add_argument("name", metavar="NAME")
    _add_top(parser)

    parser = _on_run(commands, "export", export)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to make")
    parser.add_argument("--format", help="parquet (the default), npy, safetensors, tsv or word2vec")
    files = "files of entities (default: the run's partitions for Parquet, or else 1)"
    parser.add_argument("--partitions", type=int, metavar="N", help=files)

    parser.add_argument("--replace", action="store_true", help="replace the export of another run")

    parser = _on_run(commands, "report", report)
    parser.add_argument("--out", metavar="FILE", help="(default: RUN/report.html)")


def _on_run(commands: Any, name: str, run: Any, reads: bool = False) -> Parser:
    parser = command(commands, name, run)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--model", metavar="FILE.py:CLASS", help="the run's model, if your own")
    add_json(parser)
    add_options(parser, "where", JobOptions, only=SCORING)
    if reads:
        add_options(parser, "how to read a file of triples", ImportOptions, only=READING)
    return parser


def _add_top(parser: Parser) -> None:
    parser.add_argument("--top", type=int, metavar="N", help="answers to list (default: 10)")


def _load(values: dict[str, Any]) -> tuple["Run", bool]:
    settings = {name: values.pop(name) for name in ("run", "model", *SCORING) if name in values}
    return api.load(**settings), values.pop("json")


def evaluate(values: dict[str, Any]) -> None:
    """Rank held-out triples against all entities."""
    run, as_json = _load(values)
    result = run.evaluate(**values, together=is_launched())
    text = [lines({k: v for k, v in result.items() if not k.startswith("by_")})]
    for title in (key for key in result if key.startswith("by_")):
        keys = ["mrr", "hits@1", "hits@3", "hits@10", *["baseline"] * values["baseline"]]
        text += ["", "".join(f"{key:>9}" for key in ["triples", *keys]) + f"  {title[3:]}"]
        for name, scores in result[title].items():
            numbers = (scores[key]["mrr"] if key == "baseline" else scores[key] for key in keys)
            cells = "".join(f"{x:9.4f}" for x in numbers)
            text.append(f"{scores['triples']:9}{cells}  {as_cell(name)}")
    show(result, as_json, "\n".join(text))


def predict(values: dict[str, Any]) -> None:
    """List the best tails or heads, leaving out known triples."""
    if ("queries" in values) == ("relation" in values):
        raise UserError("give --relation with --head or --tail, or --queries alone")
    run, as_json = _load(values)
    if "candidates" in values:
        values["candidates"] = _read_names(values["candidates"], values.get("encoding"))
    if "queries" not in values:
        if "candidates" in values:
            values.pop("encoding", None)
        answers = run.predict(**values)
        return show(answers, as_json, _answers(answers))
    found = run.predict_many(**values)
    rows = (
        _row(query["head"], query["relation"], query["tail"], *answer.values())
        for query in found
        for answer in query["answers"]
    )
    show(found, as_json, "\n".join(["head\trelation\ttail\trank\tname\tscore", *rows]))


def score(values: dict[str, Any]) -> None:
    """Score a file of triples; higher is more plausible."""
    run, as_json = _load(values)
    columns, scores = run.scored(**values)
    numbers = (None if math.isnan(x) else x for x in scores.tolist())
    rows = zip(*(column.to_pylist() for column in columns), numbers, strict=True)
    keys = "head", "relation", "tail", "score"
    if as_json:
        return show([dict(zip(keys, row, strict=True)) for row in rows], True)
    print(_row(*keys))
    sys.stdout.writelines(_row(*row) + "\n" for row in rows)


def neighbors(values: dict[str, Any]) -> None:
    """List the entities nearest to one, by cosine."""
    run, as_json = _load(values)
    answers = run.neighbors(**values)
    show(answers, as_json, _answers(answers))


def export(values: dict[str, Any]) -> None:
    """Write the embeddings with their names."""
    run, as_json = _load(values)
    manifest = run.export(**values, together=is_launched())
    say(f"exported {manifest['entities']:,} entities, and the relations, to {values['out']}")
    if as_json:
        show(manifest, True)


def report(values: dict[str, Any]) -> None:
    """Write one HTML page about a run."""
    run, as_json = _load(values)
    path = run.report(**values)
    show(path, as_json, path)


def _read_names(path: str, encoding: str | None) -> list[str]:
    from distkge.support.storage import Location

    try:
        text = Location.of(path).read().decode(encoding or "utf-8-sig")
    except (OSError, LookupError, UnicodeError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    return [name for line in text.replace("\r", "\n").split("\n") if (name := line.strip())]


def _answers(answers: list[dict[str, Any]]) -> str:
    return "\n".join(f"{a['rank']:4} {a['score']:10.4f}  {as_cell(a['name'])}" for a in answers)


def _row(*values: Any) -> str:
    cells = (as_cell(v) if isinstance(v, str) else "" if v is None else f"{v:.9g}" for v in values)
    return "\t".join(cells)
