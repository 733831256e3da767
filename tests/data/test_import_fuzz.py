"""Seeded fuzzing of the readers: any input gives triples or a one-line error."""

import csv
import io
import os
import random

import pytest

from distkge.importing.options import ImportOptions
from distkge.importing.readers import read
from distkge.importing.readers.files import File
from distkge.importing.readers.openke import OpenKEFile
from distkge.importing.tally import Tally
from distkge.support.errors import UserError
from distkge.support.storage import Location

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
SAMPLES = {
    "in.tsv": b'a\tr\tb\t1\n"c, d"\tr\te\t2.5\nb\tq\ta\t3\n',
    "in.csv": b'Title\nhead,relation,tail,w\na:1,r,"b:\n""c""",1\nb:2,r,a:1,2\n',
    "in.txt": b'a r b\n"c d" r e\n',
    "in.sif": b"a pp b c\nd\ne pd f\n",
    "in.jsonl": b'{"s": "a", "p": "r", "o": 1, "w": 2}\n{"s": "b", "p": "r", "o": "\\u00e9"}\n',
    "in.ndjson": b'["a", "r", "b"]\n[1, "r", true]\n',
    "in.nt": b'<e:a> <e:p> _:b .\n_:b <e:p> "x"@en .\n',
    "in.ttl": b"@prefix : <e:> .\n:a :p [ :q (:b :c) ] .\n",
    "train2id.txt": b"2\n0 1 0\n1 0 0\n",
    "entity2id.txt": b"2\na\t0\nb c\t1\n",
}
PIECES = [bytes([byte]) for byte in b'\t\n\r ,;|"\\:[]{}-.e019\0\xff'] + [
    *(b"head", b"tail", b"relation", b'""', b"\xef\xbb\xbf", b"\xc3\xa9", b"\n\n", b"9" * 30)
]
CHOICES = {
    "columns": ["1,3,2", "head,relation,tail", "2,3,9"],
    "weight_column": ["4", "w"],
    "type_columns": ["1,2"],
    "type_separator": [":"],
    "header": ["yes", "no"],
    "quotes": ["yes", "no"],
    "delimiter": ["space", "tab", ",", "\\"],
    "encoding": ["utf-16", "cp1252"],
}


def mutated(data, draw):
    for _ in range(draw.randint(1, 4)):
        at = draw.randint(0, len(data))
        data = data[:at] + draw.choice([b"", *PIECES]) + data[at + draw.choice([0, 0, 1, 3, 99]) :]
    return data


def triples_of(part, options, tally):
    batches = [batch.select(["head", "relation", "tail"]) for batch in read(part, options, tally)]
    return [tuple(row.values()) for batch in batches for row in batch.to_pylist()]


def stored(name, data):
    place = Location.of(f"memory://fuzz/{name}")
    place.write(data)
    return File(place, name)


@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_files_give_triples_or_a_clear_error(name):
    draw, outcomes = random.Random(name), set()
    lists = {key: stored(key, data) for key, data in SAMPLES.items() if "2id" in key}
    lists["relation2id.txt"] = stored("relation2id.txt", b"1\nr\t0\n")
    for _ in range(ROUNDS):
        part = stored(name, mutated(SAMPLES[name], draw))
        if name in lists:
            part = OpenKEFile.splits(lists)["train"][0]
        chosen = {key: draw.choice(its) for key, its in CHOICES.items() if draw.random() < 0.12}
        options = ImportOptions(bad_lines=draw.choice(["error", "skip"]), **chosen)
        tally = Tally()
        try:
            triples = triples_of(part, options, tally)
        except UserError as error:
            assert "\n" not in str(error) and "damaged" not in str(error)
            outcomes.add("error")
        else:
            assert all(map(all, triples))
            assert tally.read == len(triples) + tally.dropped.total()
            outcomes.add("result")
    assert outcomes == {"error", "result"}


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_random_names_survive_the_csv_module(delimiter):
    draw = random.Random(delimiter)
    letters = "ab ,;|\"'#\\é\u2028" + "\n\t" * (delimiter != "\t")

    def name():
        return "".join(draw.choices(letters, k=draw.randint(1, 5))).strip(" \t") or "a"

    for _ in range(ROUNDS):
        triples = [(name(), name(), name()) for _ in range(draw.randint(1, 5))]
        triples = [triple for triple in triples if not any(" \n" in text for text in triple)]
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(triples)
        part = stored("in.csv", text.getvalue().encode())
        assert triples_of(part, ImportOptions(delimiter=delimiter), Tally()) == triples
