"""The options of an import. Nothing heavy is imported here: the command line reads them."""

import re
from dataclasses import dataclass, fields
from typing import Any

from distkge.support.declare import option

INPUT_FORMATS = ("text", "sif", "jsonl", "parquet", "arrow", "npy", "ntriples", "nquads", "turtle")
IN_MEMORY = "<in memory>"
FILES = ("valid", "test", "labels")  # the options that name input
AUTO = ("auto", "yes", "no")


def without_secrets(path: str) -> str:
    """A URL less its user and password, and on the web less its query, which may hold a token."""
    path = re.sub(r"^(\w+://)[^/]*@", r"\1", path)
    return re.sub(r"(?s)^(https?://[^?#]*).*", r"\1", path)


@dataclass(frozen=True)
class ImportOptions:
    valid: str | object = option(
        None, "validation triples: a file, glob, folder or URL", word="FILE"
    )
    test: str | object = option(None, "test triples: a file, glob, folder or URL", word="FILE")
    holdout: float | None = option(
        None,
        "share of the triples to hold out for valid and test together; 0 trains on everything "
        "(default: 0.1, up to about 20,000 triples, if neither split is given)",
        least=0,
        most=0.9,
        word="SHARE",
    )
    target_relation: tuple[str, ...] = option(
        (), "hold out, validate on and report only this relation; may be repeated", word="NAME"
    )
    columns: str | None = option(
        None, "HEAD,RELATION,TAIL or HEAD,TAIL, as column names or positions from 1", word="H,R,T"
    )
    relation: str | None = option(
        None, "the one relation of a list of pairs (default: edge)", word="NAME"
    )
    undirected: tuple[str, ...] = option(
        (),
        "a relation whose edges hold both ways, or all; may be repeated",
        bare="all",
        word="NAME",
    )
    truth_column: str | None = option(
        None,
        "column that marks false triples by -1, 0 or false; or none (default: by its values)",
        word="COLUMN",
    )
    labels: str | None = option(
        None, "a table of entities' names with readable labels, and types", word="FILE"
    )
    entity_types: str | None = option(
        None,
        "HEAD_TYPE,TAIL_TYPE of all rows, such as user,item; same ignores any type columns",
        word="H,T",
    )
    weight_column: str | None = option(
        None, "column of weights that scale each edge's loss", word="COLUMN"
    )
    type_columns: str | None = option(
        None, "HEAD_TYPE,TAIL_TYPE as column names or positions", word="H,T"
    )
    type_separator: str | None = option(
        None, "an entity's type is its name up to this text, such as :: for Gene::2625", word="MARK"
    )
    input_format: str | None = option(
        None, "how to read the input (default: by its suffix)", choices=INPUT_FORMATS
    )
    encoding: str = option("utf-8", "encoding of text files, such as cp1252 or utf-16", word="NAME")
    delimiter: str | None = option(
        None,
        "a mark such as ; or ::, 'tab' or 'space' (default: from the first lines)",
        word="MARK",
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
        None, "memory for the import, such as 4GB (default: half of what is free)", word="SIZE"
    )

    def chosen(self) -> dict[str, Any]:
        """Those that affect the dataset, and are not at their defaults."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        values |= dict.fromkeys(self.in_memory(), IN_MEMORY)
        values |= {name: without_secrets(values[name]) for name in FILES if values[name]}
        changed = (one.name for one in fields(self) if values[one.name] != one.default)
        return {name: values[name] for name in changed if name != "memory"}

    def in_memory(self) -> list[str]:
        """The splits that are given as tables or lists, from Python."""
        return [x for x in ("valid", "test") if not isinstance(getattr(self, x), str | None)]


# Those that say how to read a file of triples, which the commands that use a run take too.
READING = (
    *("columns", "type_columns", "input_format", "encoding", "delimiter", "header", "quotes"),
    "bad_lines",
)
