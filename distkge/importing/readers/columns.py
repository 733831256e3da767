"""Decides which column of a table plays which role."""

import re
from collections.abc import Sequence

from distkge.importing.doubts import Columns, shown
from distkge.importing.options import ImportOptions
from distkge.importing.readers.rows import FALSE, TRIPLE, TRUE
from distkge.importing.tally import Tally
from distkge.support.errors import UserError

# The best name for each role comes first: beside `subject`, `source` is where a fact came from.
KNOWN = {
    "head": "head subject subj sub h s entity1 e1 node1 start src from source lhs",
    "relation": "predicate relation pred relationship rel relationtype relationshiptype edgetype "
    "r p property interaction metaedge edgelabel type kind label",
    "tail": "tail object obj t o entity2 e2 node2 end dst dest destination to target rhs",
}
ENDINGS = ("", "id", "name", "label", "entity", "node", "nodeid", "uri", "iri")
SPELLINGS = {
    role: [word + ending for word in words.split() for ending in ENDINGS]
    for role, words in KNOWN.items()
}
# Single letters are also the names in small examples, so they make a header only in these sets.
LETTER_HEADERS = ({"h", "r", "t"}, {"s", "p", "o"}, {"s", "r", "o"})
# Columns that are never taken for a role just because they are left over.
IDLE = ("weight", "id", "edgeid", "index", "")
NOT_NAMES = (*IDLE, "score", "confidence", "count", "value", "rating", "timestamp", "time")
TRUTHS = ("truth", "istrue", "true", "label", "y")


def plain(name: str) -> str:
    """Without RecBole's :token, or Neo4j's (group)."""
    return re.sub(r":(token|float)$|(?<=_id)\(.*\)$|[\W_]", "", name.lower())


def requested(options: ImportOptions) -> dict[str, str]:
    """The column that the options give for each role, as a name or a position."""
    if sum(map(bool, (options.type_columns, options.type_separator, options.entity_types))) > 1:
        raise UserError("give --type-columns, --type-separator or --entity-types, not both")
    single = {"weight": options.weight_column, "truth": options.truth_column}
    wanted = {role: x.strip() for role, x in single.items() if x not in (None, "none")}  # type: ignore[union-attr]
    for flag, value, forms in [
        ("--columns", options.columns, (TRIPLE, TRIPLE[::2])),
        ("--type-columns", options.type_columns, (("head_type", "tail_type"),)),
    ]:
        if value is not None:
            names = [name.strip() for name in value.split(",")]
            if not all(names) or not (roles := [x for x in forms if len(x) == len(names)]):
                listed = " or ".join(",".join(form).upper() for form in forms)
                raise UserError(f"{flag} takes {listed}, not {value!r}")
            wanted |= dict(zip(roles[0], names, strict=True))
    return wanted


def is_position(column: str) -> bool:
    return re.fullmatch("[0-9]{1,9}", column) is not None


def find(column: str, names: Sequence[str]) -> int | None:
    """The index of a column by its exact name, or else in any case."""
    for fold in (str, str.casefold):
        if fold(column) in (folded := [fold(name.strip()) for name in names]):
            return folded.index(fold(column))
    return None


def known_roles(names: Sequence[str], taken: Sequence[int] = ()) -> dict[str, int]:
    """The columns whose names say that they are the head, the relation or the tail."""
    free = {plain(name): at for at, name in reversed(list(enumerate(names))) if at not in taken}
    roles = {}
    for role, spellings in SPELLINGS.items():
        if word := next((word for word in spellings if word in free), None):
            roles[role] = free[word]
    letters = {word for at in roles.values() if len(word := plain(names[at])) == 1}
    if letters and letters not in LETTER_HEADERS:
        roles = {role: at for role, at in roles.items() if len(plain(names[at])) > 1}
    return roles


def assign(table: Columns, options: ImportOptions, tally: Tally) -> dict[str, int]:
    """The index of each role's column. A list of pairs has no relation."""
    file, names, roles = table.file, table.names, table.roles
    listing = ", ".join(f"{at}: {shown(name)}" for at, name in enumerate(names[:20], 1))
    # A column that the first row lacks is the likeliest cause of its not being a header.
    wanted = sorted(requested(options).items(), key=lambda x: find(x[1], names) is not None)
    for role, column in wanted:
        at = int(column) - 1 if is_position(column) else find(column, names) if table.named else -1
        if at is not None and 0 <= at < len(names):
            roles["negated" if role == "truth" and plain(names[at]) == "negated" else role] = at
        elif role != "truth":  # train often has only true triples, and no such column
            raise UserError(f"{file} has no column {column!r}; its columns are {listing}")
    words = {plain(name): at for at, name in enumerate(names) if table.named}
    if not options.truth_column:
        roles |= _truth(table, words)
    is_assumed = "head" not in roles and _guess(table, words, listing)
    if len({roles[x] for x in TRIPLE if x in roles}) < len(roles.keys() & TRIPLE):
        raise UserError("--columns takes three different columns, or two")
    if "relation" in roles and options.relation and tally.is_graph:
        ends, others = (roles["head"], roles["tail"]), [roles["relation"]]
        readings = {k: v for k, v in table.readings(ends, others).items() if "relation" not in k}
        raise table.ask("--relation is for a list of pairs, and this has three columns", readings)
    for role, at in roles.items():
        if table.named and role in TRIPLE and not options.columns and names.count(names[at]) > 1:
            raise UserError(f"{file} has two columns {shown(names[at])}; give --columns positions")
    if not (options.type_columns or options.type_separator or options.entity_types):
        roles |= _types(table, words)
    if not tally.first:
        tally.first, tally.is_assumed = table, is_assumed
    tally.has_truth |= bool(roles.keys() & {"truth", "negated"})
    return roles


def _guess(table: Columns, words: dict[str, int], listing: str) -> bool:
    """Add the triple's roles, by name or else by position. Returns whether that was their order."""
    roles, names = table.roles, table.names
    known = known_roles(names, [*roles.values()]) if table.named else {}
    roles |= known
    taken = [*roles.values(), *_types(table, words).values()]
    rest = [at for at in table.filled if at not in taken]
    free = [at for at in rest if not table.named or plain(names[at]) not in NOT_NAMES]
    missing = [role for role in TRIPLE if role not in known]
    ends = [role for role in missing if role != "relation"]
    if not missing or len(rest) == len(free) == len(missing):
        roles |= dict(zip(missing, free, strict=False))
        if missing != ["relation"] or not _is_no_relation(table, free[0]):
            return len(missing) > 1
    elif len(free) == len(ends) and all(plain(names[x]) in IDLE for x in rest if x not in free):
        roles |= dict(zip(ends, free, strict=True))
        if "weight" in words and "relation" not in roles:
            roles.setdefault("weight", words["weight"])
        return False
    cause = f"cannot tell the head, relation and tail among its columns ({listing})"
    if not ends:
        raise table.ask(cause, table.readings((known["head"], known["tail"]), rest))
    free = [at for at in table.filled if table.values(at) and (at in free or at in known.values())]
    readings = table.any_order(free) if len(free) > 2 else {}
    if len(free) == 2:
        readings = table.readings(free, [at for at in rest if at not in free])
    raise table.ask(
        cause, readings | {"others": "names or positions: --columns HEAD,RELATION,TAIL"}
    )


def _is_no_relation(table: Columns, at: int) -> bool:
    """Whether the column that is left beside a named head and tail has numbers, or their type."""
    stems = (stem(table.names[table.roles[side]]) for side in ("head", "tail"))
    return table.is_numeric(at) or plain(table.names[at]) in (f"{x}type" for x in stems)


def stem(name: str) -> str:
    return re.sub("(id|name|index|idx)$", "", plain(name))


def _truth(table: Columns, words: dict[str, int]) -> dict[str, int]:
    """KGX's `negated`; a column named for the truth; or with no header, a fourth of 1 and -1."""
    if "negated" in words:
        return {"negated": words["negated"]}
    found = [(words[x], TRUE + FALSE) for x in TRUTHS if x in words and len(words) > 2]
    for at, marks in found + [(3, ("1", "+1", "-1"))] * (len(table.names) == 4 and not table.named):
        values = {value.lower() for value in table.values(at)}
        if values and values <= {*marks} and at not in table.roles.values():
            return {"truth": at}
    return {}


def _types(table: Columns, words: dict[str, int]) -> dict[str, int]:
    """Columns that are named as the head's and the tail's are, with `type`."""
    found = {}
    for side in {"head", "tail"} & table.roles.keys():
        if (word := stem(table.names[table.roles[side]]) + "type") in words:
            found[f"{side}_type"] = words[word]
    return found if len(found) == 2 else {}
