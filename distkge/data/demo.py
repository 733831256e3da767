"""The `demo` graph: invented families, towns and employers, the same on every machine."""

import random
from itertools import pairwise, permutations, product

Triple = tuple[str, str, str]

_FIRST_NAMES = (
    "Ada Alan Amara Anton Bea Boris Carla Chen Dara Diego Edith Emil Farah Felix Greta Hana "
    "Hugo Ines Ivan Jonas Julia Kai Lena Luca Maya Milo Nadia Noah Olga Omar Priya Quinn Rosa "
    "Sami Tess Theo Uma Vera Yara Zeno"
)
_SURNAME_PARTS = (
    "Ash Black Brad Cald Carr Dun Fair Gold Hart Haw Kings Lang Lock Mar Nor Pem Red Stan Whit Win",
    "by croft dale er ley low man ridge son ton wood worth",
)
_TOWN_PARTS = (
    "Alder Birch Cedar Elm Hazel Larch Maple Oak Rowan Willow",
    "bridge field ford haven mouth port",
)
_COUNTIES = "Amber Coral Flint Garnet Jade Onyx Opal Pearl Quartz Slate"
_TRADES = "Bakery Bank Brewery Clinic Foundry Library Mill Press School Theatre"
_HELD_OUT = 500  # triples in each of valid and test


def demo_splits() -> dict[str, list[Triple]]:
    """The train, valid and test triples. Each held-out triple follows from triples in train."""
    world = _World(random.Random(0))
    world.build_towns()
    for surname in _compounds(_SURNAME_PARTS):
        world.build_family(surname)
    held = world.hold_out(2 * _HELD_OUT)
    train = sorted(world.premises.keys() - held)
    return {"train": train, "valid": held[:_HELD_OUT], "test": held[_HELD_OUT:]}


def _compounds(parts: tuple[str, str]) -> list[str]:
    return [start + end for start, end in product(parts[0].split(), parts[1].split())]


class _World:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        # Every fact, with the facts that it follows from, if any.
        self.premises: dict[Triple, tuple[Triple, ...]] = {}
        self.county: dict[str, str] = {}
        self.towns: dict[str, list[str]] = {}  # by county
        self.employers: dict[str, list[str]] = {}  # by town

    def build_towns(self) -> None:
        towns, counties = _compounds(_TOWN_PARTS), _COUNTIES.split()
        self.rng.shuffle(towns)
        for index, name in enumerate(counties):
            county = f"{name} County"
            self.towns[county] = towns[index :: len(counties)]
            for one, other in pairwise(self.towns[county]):
                self._both_ways(one, "borders", other, "borders")
            for town in self.towns[county]:
                self.county[town] = county
                self._state(town, "town_in", county)
                trades = self.rng.sample(_TRADES.split(), 3)
                self.employers[town] = [f"{town} {trade}" for trade in trades]
                for employer in self.employers[town]:
                    self._state(employer, "based_in", town)

    def build_family(self, surname: str) -> None:
        """Three generations, whose households all live in one county."""
        names = [f"{first} {surname}" for first in _FIRST_NAMES.split()]
        self.rng.shuffle(names)
        towns = self.rng.choice(list(self.towns.values()))
        elders = [names.pop(), names.pop()]
        heirs = [names.pop() for _ in range(self.rng.randint(2, 3))]
        self._relate(elders, heirs)
        self._house(elders, self.rng.choice(towns))
        for heir in heirs:
            couple = [heir, names.pop()]
            children = [names.pop() for _ in range(self.rng.randint(1, 3))]
            self._relate(couple, children)
            self._house(couple + children, self.rng.choice(towns))
            for adult in couple:
                self._employ(adult, self.rng.choice(towns))
            for elder, child in product(elders, children):
                self._compose((elder, "parent_of", heir), "parent_of", child, "grandparent_of")

    def hold_out(self, count: int) -> list[Triple]:
        """Random facts whose premises, and so whose entities, all stay behind."""
        candidates = [fact for fact, premises in self.premises.items() if premises]
        self.rng.shuffle(candidates)
        held: dict[Triple, None] = {}
        needed: set[Triple] = set()
        for fact in candidates:
            premises = self.premises[fact]
            if len(held) < count and fact not in needed and held.keys().isdisjoint(premises):
                held[fact] = None
                needed.update(premises)
        return list(held)

    def _relate(self, couple: list[str], children: list[str]) -> None:
        self._both_ways(couple[0], "married_to", couple[1], "married_to")
        for parent, child in product(couple, children):
            self._both_ways(parent, "parent_of", child, "child_of")
        for one, other in permutations(children, 2):
            self._both_ways(one, "sibling_of", other, "sibling_of")

    def _house(self, people: list[str], town: str) -> None:
        for person in people:
            home = self._state(person, "lives_in", town)
            self._compose(home, "town_in", self.county[town], "lives_in_county")

    def _employ(self, person: str, town: str) -> None:
        employer = self.rng.choice(self.employers[town])
        self._both_ways(person, "works_for", employer, "employs")
        self._compose((person, "works_for", employer), "based_in", town, "works_in")

    def _state(self, head: str, relation: str, tail: str) -> Triple:
        self.premises[head, relation, tail] = ()
        return head, relation, tail

    def _both_ways(self, head: str, relation: str, tail: str, inverse: str) -> None:
        there, back = (head, relation, tail), (tail, inverse, head)
        self.premises[there], self.premises[back] = (back,), (there,)

    def _compose(self, first: Triple, second: str, tail: str, relation: str) -> None:
        head, _, middle = first
        self.premises[head, relation, tail] = (first, (middle, second, tail))
