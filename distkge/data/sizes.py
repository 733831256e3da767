"""The sizes of well-known graphs. Nothing heavy is imported here: the command line reads them."""

from typing import NamedTuple


class GraphSize(NamedTuple):
    entities: int
    relations: int
    edges: int  # in the training split


PRESETS = {
    "fb15k-237": GraphSize(14_541, 237, 272_115),
    "wikidata5m": GraphSize(4_594_485, 822, 20_614_279),
    "freebase86m": GraphSize(86_054_151, 14_824, 304_727_650),
}
