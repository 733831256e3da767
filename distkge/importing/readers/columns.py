"""Decides which column of a table plays which role."""

import re
from collections.abc import Sequence

from distkge.importing.options import ImportOptions
from distkge.importing.readers.rows import TRIPLE
from distkge.importing.tally import shown
from distkge.support.errors import UserError

# The best name for each role comes first: beside `subject`, `source` is where a fact came from.
KNOWN = {
    "head": "head subject subj sub h s entity1 e1 node1 start src from source lhs",
    "relation": "relation predicate pred relationship rel relationtype relationshiptype edgetype "
    "r p property interaction metaedge edgelabel type kind label",
    "tail": "tail object obj t o entity2 e2 node2 end dst dest destination to target rhs",
}
ENDINGS = ("", "id", "name", "label", "entity", "node", "uri", "iri")
SPELLINGS = {
    role: [word + ending for word in words.split() for ending in ENDINGS]
    for role, words in KNOWN.items()
}
# Single letters are also the names in small examples, so they make a header only in these sets.
LETTER_HEADERS = ({"h", "r", "t"}, {"s", "p", "o"}, {"s", "r", "o"})
# Columns that are never taken for a role just because they are left over.
NOT_NAMES = ("weight", "score", "confidence", "count", "id", "edgeid", "index")
MANY_RELATIONS = 20


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def requested(options: ImportOptions) -> dict[str, str]:
    """The column that the options give for each role, as a name or a position."""
    if options.type_columns and options.type_separator:
        raise UserError("give --type-columns or --type-separator, not both")
    wanted = {} if options.weight_column is None else {"weight": options.weight_column.strip()}
    for flag, value, roles in [
        ("--columns", options.columns, TRIPLE),
        ("--type-columns", options.type_columns, ("head_type", "tail_type")),
    ]:
        if value is not None:
            names = [name.strip() for name in value.split(",")]
            if len(names) != len(roles) or not all(names):
                raise UserError(f"{flag} takes {','.join(roles).upper()}, not {value!r}")
            wanted |= dict(zip(roles, names, strict=True))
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


def assign(
    file: str,
    names: Sequence[str],
    options: ImportOptions,
    *,
    named: bool = True,
    filled: Sequence[int] | None = None,
) -> tuple[dict[str, int], bool]:
    """The index of each role's column, and whether their order is only assumed.

    `names` is the first row if the columns are not `named`. `filled` lists those that hold data.
    """
    listing = ", ".join(f"{at}: {shown(name)}" for at, name in enumerate(names[:20], 1))
    roles = {}
    for role, column in requested(options).items():
        at = int(column) - 1 if is_position(column) else find(column, names) if named else None
        if at is None or not 0 <= at < len(names):
            raise UserError(f"{file} has no column {column!r}; its columns are {listing}")
        roles[role] = at
    assumed = False
    if "head" not in roles:
        taken = list(roles.values())
        known = known_roles(names, taken) if named else {}
        rest = range(len(names)) if filled is None else filled
        rest = [at for at in rest if at not in taken and at not in known.values()]
        missing = [role for role in TRIPLE if role not in known]
        unfit = named and any(plain(names[at]) in NOT_NAMES for at in rest)
        if missing and (len(rest) != len(missing) or unfit):
            raise UserError(
                f"{file}: cannot tell the head, relation and tail among its columns ({listing}); "
                "give their names or positions, as in --columns HEAD,RELATION,TAIL"
            )
        roles |= known | dict(zip(missing, rest, strict=False))
        assumed = len(missing) > 1
    if len({roles[role] for role in TRIPLE}) < len(TRIPLE):
        raise UserError("--columns takes three different columns")
    for role, at in roles.items():
        if named and role in TRIPLE and not options.columns and names.count(names[at]) > 1:
            raise UserError(f"{file} has two columns {shown(names[at])}; give --columns positions")
    return roles, assumed


def check_order(file: str, roles: dict[str, int], relations: list, tails: list) -> None:
    """Refuse an assumed order if the relations look like entities, and the tails like relations."""
    many, few = len(set(relations)), len(set(tails))
    if many >= max(MANY_RELATIONS, 10 * few, len(relations) / 4):
        head, middle, last = (roles[role] + 1 for role in TRIPLE)
        raise UserError(
            f"{file}: in {len(relations):,} rows, column {middle} has {many:,} distinct values and "
            f"column {last} has {few}. Is the order head, tail, relation? If so give --columns "
            f"{head},{last},{middle}; if not, --columns {head},{middle},{last}"
        )
