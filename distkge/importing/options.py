"""The options of an import. Nothing heavy is imported here: the command line reads them."""

from dataclasses import dataclass, fields
from typing import Any

from distkge.support.declare import option

INPUT_FORMATS = ("text", "sif", "jsonl", "parquet", "ntriples", "nquads", "turtle")
AUTO = ("auto", "yes", "no")


@dataclass(frozen=True)
class ImportOptions:
    valid: str | None = option(None, "validation triples: a file, glob, folder or URL")
    test: str | None = option(None, "test triples: a file, glob, folder or URL")
    holdout: float | None = option(
        None,
        "share of the triples to hold out for valid and test together; 0 trains on everything "
        "(default: 0.1, up to about 20,000 triples, if neither split is given)",
        least=0,
        most=0.9,
    )
    target_relation: tuple[str, ...] = option(
        (), "hold out, validate on and report only this relation; may be repeated"
    )
    columns: str | None = option(None, "HEAD,RELATION,TAIL as column names, or positions from 1")
    weight_column: str | None = option(None, "column of weights that scale each edge's loss")
    type_columns: str | None = option(None, "HEAD_TYPE,TAIL_TYPE as column names or positions")
    type_separator: str | None = option(
        None, "an entity's type is its name up to this text, such as :: for Gene::2625"
    )
    input_format: str | None = option(
        None, "how to read the input (default: by its suffix)", choices=INPUT_FORMATS
    )
    encoding: str = option("utf-8", "encoding of text files, such as cp1252 or utf-16")
    delimiter: str | None = option(
        None, "one character, 'tab' or 'space' (default: from the first lines)"
    )
    header: str = option("auto", "whether text files start with column names", choices=AUTO)
    quotes: str = option("auto", "whether double quotes enclose fields, as in CSV", choices=AUTO)
    bad_lines: str = option(
        "error", "stop at a malformed line, or skip and count it", choices=("error", "skip")
    )
    duplicates: str = option(
        "drop", "drop repeats of a triple, or sum them into its weight", choices=("drop", "sum")
    )
    unseen: str = option(
        "keep",
        "keep or drop valid and test triples with an entity or relation that train lacks",
        choices=("keep", "drop"),
    )
    memory: str | None = option(
        None, "memory for the import, such as 4GB (default: half of what is free)"
    )

    def chosen(self) -> dict[str, Any]:
        """Those that affect the dataset, and are not at their defaults."""
        changed = (one.name for one in fields(self) if getattr(self, one.name) != one.default)
        return {name: getattr(self, name) for name in changed if name != "memory"}


# Those that say how to read a file of triples, which the commands that use a run take too.
READING = (
    *("columns", "type_columns", "input_format", "encoding", "delimiter", "header", "quotes"),
    "bad_lines",
)
