"""The account of an import: every row read is kept, or dropped for a stated reason."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from distkge.importing.doubts import Columns, shown
from distkge.support.console import say
from distkge.support.errors import UserError

MAX_NOTES = 8


@dataclass
class Tally:
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    unseen: int = 0  # valid and test triples kept with an entity or relation that train lacks
    overlap: int = 0  # valid and test triples that an earlier split has too
    examples: list[tuple[str, ...]] = field(default_factory=list)
    headers: dict[str, list[str]] = field(default_factory=dict)  # the last, by delimiter
    is_graph: bool = True  # and not queries, whose columns may repeat in any way
    first: Columns | None = None  # the first table that was read
    is_assumed: bool = False  # whether its roles were taken from their positions
    has_truth: bool = False  # whether any table marks triples as true or false
    mirrors: int = 0  # added for undirected relations
    _files: dict[bool, str] = field(default_factory=dict)  # the first with relations, and without
    _notes: set[str] = field(default_factory=set)

    def skip(self, reason: str, rows: int = 1) -> None:
        """Count rows that were read and are not triples."""
        self.read += int(rows)
        self.drop(reason, rows)

    def drop(self, reason: str, rows: int) -> None:
        """Count triples, already counted as read, that the dataset leaves out."""
        if rows:
            self.dropped[reason] += int(rows)

    def check_alike(self, file: str, has_relations: bool) -> None:
        """Two columns beside files of triples are more often labels than edges."""
        self._files.setdefault(has_relations, file)
        if len(self._files) > 1:
            raise UserError(
                f"{self._files[False]} has pairs, and {self._files[True]} has triples; if it has"
                " labels, give it as --labels, and if edges, add a column for their relation"
            )

    def note(self, message: str) -> None:
        """Tell how the input was understood, without a line for each of a thousand parts."""
        if message not in self._notes and len(self._notes) < MAX_NOTES:
            self._notes.add(message)
            say(message)

    def counts(self, kept: int) -> dict[str, Any]:
        return {
            "read": self.read,
            "kept": kept,
            "dropped": dict(sorted(self.dropped.items())),
            "unseen": self.unseen,
            "overlap": self.overlap,
            **({"mirrors": self.mirrors} if self.mirrors else {}),
        }

    def equation(self, kept: int) -> str:
        terms = [f"{rows:,} {reason}" for reason, rows in sorted(self.dropped.items())]
        return f"{self.read:,} rows read = " + " + ".join([f"{kept:,} triples kept", *terms])

    def report(self, sizes: dict[str, int], relations: list[str]) -> None:
        say("First triples, as (head, relation, tail):")
        for example in self.examples:
            say("  (" + ", ".join(map(shown, example)) + ")")
        say(self.equation(sum(sizes.values()) - self.mirrors))
        if self.mirrors:
            say(f"{self.mirrors:,} mirrors are added, for the undirected relations.")
        if self.overlap:
            say(
                f"Warning: {self.overlap:,} valid or test triples are also in an earlier split, "
                "which inflates the scores."
            )
        if self.unseen:
            say(
                f"{self.unseen:,} valid and test triples have an entity or relation that train "
                "lacks. They are kept; --unseen drop leaves them out."
            )
        spellings: dict[str, str] = {}
        for name in relations:
            plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
            if (other := spellings.setdefault(plain, name)) != name:
                self.note(f"Warning: {shown(other)} and {shown(name)} are kept as two relations.")
        if not sizes["valid"] and not sizes["test"]:
            say("Nothing is held out: training uses every triple, and there will be no scores.")
