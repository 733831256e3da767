"""The commands that use a trained run."""

import sys
from typing import TYPE_CHECKING, Any

from distkge import api
from distkge.cli.flags import Parser, add_json, add_options, command, lines, show
from distkge.importing.options import READING, ImportOptions
from distkge.options import SCORING, JobOptions
from distkge.outputs.escaping import as_cell
from distkge.parallel.launch import is_launched
from distkge.support.console import say, speaks
from distkge.support.declare import flag
from distkge.support.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

    from distkge.outputs.listing import Listing
    from distkge.run import Run


def add_commands(commands: Any) -> None:
    parser = _on_run(commands, "eval", evaluate)
    parser.add_argument(
        "--split", choices=("test", "valid", "train"), help="the triples to rank (default: test)"
    )
    parser.add_argument("--triples", metavar="FILE", help="rank these triples in place of a split")
    kinds = "relation", "side", "kind"
    parser.add_argument("--by", action="append", choices=kinds, help="a breakdown; may be repeated")
    parser.add_argument("--typed", action="store_true", help="rank among the relation's types")
    parser.add_argument("--baseline", action="store_true", help="also rank by popularity")
    parser.add_argument("--limit", type=int, metavar="N", help="rank a fixed sample of N triples")

    at = "also the recall and NDCG of each head's best K tails; may be repeated"
    parser.add_argument("--at", type=int, action="append", metavar="K", help=at)
    ranks = "write each triple's ranks to FILE.csv or FILE.parquet"
    parser.add_argument("--ranks", metavar="FILE", help=ranks)
    given = "rank among the candidates in this file, or among those that came with the graph"
    parser.add_argument("--candidates", nargs="?", const=True, metavar="FILE", help=given)
    _add_false(parser, "tell true triples from these, with thresholds fitted on valid")

    parser = _on_run(commands, "predict", predict, answers=True)
    parser.add_argument("--head", metavar="NAME", help="predict this head's tails, or relations")
    parser.add_argument("--tail", metavar="NAME", help="predict this tail's heads, or relations")
    parser.add_argument("--relation", metavar="NAME", help="alone, it predicts its best new pairs")
    parser.add_argument("--queries", metavar="FILE", help="triples with ? as their head or tail")
    _add_top(parser)
    parser.add_argument("--include-known", action="store_true", help="keep the known triples")
    parser.add_argument("--candidates", metavar="FILE", help="choose among these names, one a line")
    parser.add_argument("--any-type", action="store_true", help="not only the relation's types")
    _add_probability(parser)

    parser = _on_run(commands, "score", score, answers=True)
    parser.add_argument("triples", metavar="TRIPLES", help="a file in any input format")
    both = "the mean of both directions' scores, as for predicted pairs"
    parser.add_argument("--both", action="store_true", help=both)
    _add_probability(parser)

    parser = _on_run(commands, "neighbors", neighbors, answers=True)
    parser.add_argument("name", metavar="NAME", nargs="*", help="one entity or several")
    parser.add_argument("--names", metavar="FILE", help="more of them, one a line")
    parser.add_argument("--type", metavar="TYPE", help="only neighbours of this type")
    _add_top(parser)

    parser = _on_run(commands, "list", listed)
    parser.add_argument("what", choices=("entities", "relations"), help="what to list")
    parser.add_argument("--type", metavar="TYPE", help="only the entities of this type")
    _add_out(parser)

    parser = _on_run(commands, "export", export)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to make")
    parser.add_argument("--format", help="parquet (the default), npy, safetensors, tsv or word2vec")
    files = "files of entities (default: the run's partitions for Parquet, or else 1)"
    parser.add_argument("--partitions", type=int, metavar="N", help=files)

    parser.add_argument("--replace", action="store_true", help="replace the export of another run")

    parser = _on_run(commands, "report", report)
    parser.add_argument("--out", metavar="FILE", help="the page (default: RUN/report.html)")
    _add_labels(parser)


def _on_run(commands: Any, name: str, run: Any, answers: bool = False) -> Parser:
    parser = command(commands, name, run)
    parser.add_argument("run", metavar="RUN", help="the folder that train made")
    parser.add_argument("--model", metavar="FILE.py:CLASS", help="the run's model, if your own")
    add_json(parser)
    if answers:
        _add_out(parser)
        lenient = "give no answer for an unknown name, in place of an error"
        parser.add_argument("--allow-unknown", action="store_true", help=lenient)
    if answers or name == "eval":
        new = "edges of new entities, whose rows are fitted first, so that they can be asked about"
        parser.add_argument("--new-edges", metavar="FILE", help=new)
        add_options(parser, "how to read a file of triples", ImportOptions, only=READING)
    add_options(parser, "where", JobOptions, only=SCORING)
    return parser


def _add_top(parser: Parser) -> None:
    parser.add_argument("--top", type=int, metavar="N", help="answers to list (default: 10)")


def _add_out(parser: Parser) -> None:
    parser.add_argument("--out", metavar="FILE", help="write a table: FILE.csv or FILE.parquet")
    _add_labels(parser)


def _add_labels(parser: Parser) -> None:
    parser.add_argument("--labels", metavar="FILE", help="a table of names and readable labels")


def _add_false(parser: Parser, text: str) -> None:
    text += "; a folder with valid and test files, or else those that came with the graph"
    parser.add_argument("--false-triples", nargs="?", const=True, metavar="FOLDER", help=text)


def _add_probability(parser: Parser) -> None:
    fitted = "add a probability, fitted on the validation split"
    parser.add_argument("--probability", action="store_true", help=fitted)
    rate = "the share of such triples that is true (default: 0.5)"
    parser.add_argument("--base-rate", type=float, metavar="SHARE", help=rate)
    _add_false(parser, "fit the probability against these")


def _load(values: dict[str, Any]) -> tuple["Run", bool]:
    names = "run", "model", "labels", *SCORING
    run = api.load(**{name: values.pop(name) for name in names if name in values})
    if "new_edges" in values:
        reading = {name: values[name] for name in READING if name in values}
        run = run.with_entities(values.pop("new_edges"), **reading)
        if not values.keys() & {"queries", "triples", "false_triples"}:  # no other file is read
            for name in reading:
                del values[name]
    return run, values.pop("json")


def _out(values: dict[str, Any]) -> str | None:
    """It is checked before any work is done."""
    from distkge.outputs.listing import check_suffix

    if "out" in values:
        check_suffix(values["out"])
    return values.pop("out", None)


def _deliver(
    found: "Listing | pa.Table", out: str | None, as_json: bool, is_short: bool = False
) -> None:
    """To a file; or on stdout as JSON, as a short list for people, or as TSV."""
    from distkge.outputs import listing

    table = found.to_arrow() if isinstance(found, listing.Listing) else found
    if out and speaks():
        listing.write_table(table, out)
        say(f"wrote {len(table):,} rows to {out}")
    if as_json:
        show(found if isinstance(found, list) else table.to_pylist(), True)
    elif is_short and not out and not len(found):
        say("nothing is left to suggest; see --include-known and --any-type")
    elif is_short and not out:
        show(None, False, "\n".join(map(_answer, found)))
    elif not out and speaks():
        sys.stdout.writelines(listing.lines(table, "\t"))


def _answer(row: dict[str, Any]) -> str:
    def named(key: str, label: str) -> str:
        return as_cell(row[key]) + (f" ({as_cell(row[label])})" if row.get(label) else "")

    ends = (named(side, f"{side}_label") for side in ("head", "tail"))
    odds = f"{row['probability']:7.3f}" if "probability" in row else ""
    what = named("name", "label") if "name" in row else "  ".join(ends)
    return f"{row['rank']:4} {row['score']:10.4f}{odds}  {what}"


def evaluate(values: dict[str, Any]) -> None:
    """Rank held-out triples against all entities, or measure a run by another protocol."""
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
    """List the best tails, heads, pairs or relations, leaving out known triples."""
    if "queries" in values and values.keys() & {"head", "relation", "tail"}:
        raise UserError("give --relation with --head or --tail, or --queries alone")
    if "candidates" in values:
        values["candidates"] = _read_names(values["candidates"], values.get("encoding"))
    out, (run, as_json) = _out(values), _load(values)
    if "queries" in values:
        return _deliver(run.predict_many(**values), out, as_json)
    if values.pop("allow_unknown"):
        raise UserError("--allow-unknown is for --queries")
    if "candidates" in values and "false_triples" not in values:
        values.pop("encoding", None)
    _deliver(run.predict(**values), out, as_json, is_short=True)


def score(values: dict[str, Any]) -> None:
    """Score a file of triples; higher is more plausible."""
    out, (run, as_json) = _out(values), _load(values)
    _deliver(run.scores(**values), out, as_json)


def neighbors(values: dict[str, Any]) -> None:
    """List the entities nearest to one or to several, by cosine."""
    names, file = values.pop("name"), values.pop("names", None)
    if not names and not file:
        raise UserError("give one or more names, or --names FILE")
    is_one = len(names) == 1 and not file
    asked = (
        names[0] if is_one else names + (_read_names(file, values.get("encoding")) if file else [])
    )
    out, (run, as_json) = _out(values), _load(values)
    values.pop("encoding", None)
    for name in values.keys() & READING:
        raise UserError(f"{flag(name)} says how to read --new-edges, and none are given")
    _deliver(run.neighbors(asked, **values), out, as_json, is_short=is_one)


def listed(values: dict[str, Any]) -> None:
    """List a run's entities or its relations."""
    out, (run, as_json) = _out(values), _load(values)
    if values["what"] == "relations" and "type" in values:
        raise UserError("--type is for entities")
    is_entities = values.pop("what") == "entities"
    _deliver(run.entities(**values) if is_entities else run.relations(), out, as_json)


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
