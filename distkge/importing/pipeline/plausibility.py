"""Checks on the whole graph that a table's columns were rightly guessed."""

import numpy as np
import pyarrow as pa

from distkge.data.dataset import TEXT
from distkge.data.hashing import hash_names
from distkge.importing.doubts import Columns
from distkge.importing.pipeline.naming import Graph
from distkge.support.console import say

FEW, MANY = 8, 20  # distinct values, below which a likeness or a count proves nothing
ALIKE = 0.3  # the share of two columns' values that is in both


def check_reading(graph: Graph, table: Columns, is_assumed: bool, is_typed: bool) -> None:
    """`table` is the first of train. `is_assumed`: its roles were taken from their positions."""
    roles = table.roles
    ends, is_assumed = (roles["head"], roles["tail"]), is_assumed and "relation" in roles
    may_clash = "relation" not in roles or all(map(table.is_integer, ends))
    kinds = not is_typed and may_clash and table.kinds(*ends)
    if not kinds and not is_assumed:
        return
    heads, tails = np.zeros((2, len(graph.hashes)), bool)
    for edges in map(graph.edges.run, range(len(graph.edges.runs))):
        heads[edges["head"].to_numpy()] = tails[edges["tail"].to_numpy()] = True
    shared = int((heads & tails).sum())
    if is_assumed and (cause := _doubt(graph, table, heads, tails, shared)):
        order = [roles["head"], roles["relation"], roles["tail"]]
        raise table.ask(
            f"{cause}, so the order may be head, tail, relation", table.any_order(order)
        )
    if kinds and shared:
        raise table.ask(
            f"its columns are named for two kinds of entity, and have {shared:,} names in common",
            {"two kinds": f"--entity-types {kinds}", "one kind": "--entity-types same"},
        )
    if kinds:
        say(f"With --entity-types {kinds}, each side would be predicted only among its own kind.")


def _doubt(graph: Graph, table: Columns, heads: np.ndarray, tails: np.ndarray, shared: int) -> str:
    hashes = hash_names(pa.array(graph.relations, TEXT))
    places = np.searchsorted(graph.hashes, hashes).clip(max=len(graph.hashes) - 1)
    as_heads = np.count_nonzero((graph.hashes[places] == hashes) & heads[places])
    relations, firsts, lasts = len(hashes), np.count_nonzero(heads), np.count_nonzero(tails)
    like_middle = as_heads / (firsts + relations - as_heads)
    like_last = shared / (firsts + lasts - shared)
    middle, last = (table.roles[role] + 1 for role in ("relation", "tail"))
    if as_heads >= FEW and like_middle > max(ALIKE, 2 * like_last):
        return f"{as_heads:,} of the {relations:,} relations in column {middle} are heads too"
    if like_last >= ALIKE:
        return ""
    if relations >= MANY and (relations > 2 * lasts or (firsts >= FEW and 2 * relations >= firsts)):
        return f"column {middle} has {relations:,} distinct values and column {last} has {lasts:,}"
    has_ids = all(map(table.is_integer, table.roles.values())) and relations < max(FEW, firsts / 10)
    if len(table.rows) >= MANY and table.is_numeric(last - 1) and not shared and not has_ids:
        return f"column {last} is all numbers, and shares none with the heads"
    return ""
