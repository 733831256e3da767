"""NCCL's rules, held against real jobs over gloo: one order, matching splits, whole tensors."""

import threading
from unittest import mock

import pytest
import torch.distributed as dist
from recording import BASE

from distkge.data.dataset import Dataset
from distkge.inference.ranking import Ranking
from distkge.models.registry import find_model
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.join import join
from distkge.parallel.launch import launch
from distkge.parallel.transport import Backend
from distkge.support.declare import split_options
from distkge.training import trainer as trainers
from distkge.training.runner import epochs
from distkge.training.unsaved import fresh_trainer

CASES = {
    "default": {},
    "all entities": {"negatives": "all", "relation_prediction": 0.5},
    "delayed": {"model": "transr", "delay": True, "overlap": True},
    "parked": {"partitions": 18, "overlap": True},
}


def log_calls(folder):
    log, exchange, reduce = [], Backend.exchange, dist.all_reduce

    def note(kind, *tensors, **facts):
        assert threading.current_thread() is threading.main_thread()
        assert all(x.is_contiguous() for x in tensors) and len({x.dtype for x in tensors}) == 1
        log.append({"call": [kind, str(tensors[0].dtype), list(tensors[0].shape[1:])], **facts})

    def all_to_all(backend, sent, going, received, coming):
        assert (len(received), len(sent)) == (sum(coming), sum(going))
        assert not len(sent) or received.data_ptr() != sent.data_ptr()
        note("all-to-all", received, sent, coming=coming, going=going)
        return exchange(backend, sent, going, received, coming)

    def all_reduce(values, operation, **settings):
        note(f"all-reduce {operation} of {values.numel()}", values)
        return reduce(values, operation, **settings)

    dataset, found, trainers.PROMPT_STEPS = Dataset(folder), {}, 0
    with join(JobOptions(device="cpu", threads=1)) as group:
        group.host = group.gloo
        for name, case in CASES.items():
            given, job = split_options({**BASE, **case}, TrainOptions, JobOptions)
            kind = find_model(given.get("model", "complex"))
            with (
                fresh_trainer(dataset, kind, given, JobOptions(**job), group) as trainer,
                mock.patch.object(Backend, "exchange", all_to_all),
                mock.patch.object(dist, "all_reduce", all_reduce),
            ):
                list(epochs(trainer))
                trained = len(log)
                Ranking(dataset, dataset.triples("test")).ranks(trainer.scorer)
            found[name] = {
                "logs": group.gather(log),
                "training": trained,
                "steps": trainer.progress.updates,
            }
            log.clear()
    return found


@pytest.fixture(scope="module")
def logged(graph):
    return launch(f"{__name__}:log_calls", {"folder": graph}, 3)


@pytest.mark.parametrize("case", CASES)
def test_all_ranks_make_the_same_calls_with_matching_splits(logged, case):
    for calls in zip(*logged[case]["logs"], strict=True):
        assert all(one["call"] == calls[0]["call"] for one in calls)
        if "going" in calls[0]:
            columns = zip(*(one["going"] for one in calls), strict=True)
            assert [one["coming"] for one in calls] == list(map(list, columns))


def test_the_collectives_of_a_step_and_of_a_ranking(logged):
    found = logged["default"]
    training, ranking = found["logs"][0][: found["training"]], found["logs"][0][found["training"] :]
    rows = [one for one in training if one["call"] == ["all-to-all", "torch.float32", []]]
    assert len(rows) == 2 * found["steps"]
    assert len(ranking) == 4  # anchors, relations, targets, and the counts
