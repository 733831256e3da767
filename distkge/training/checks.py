"""Refuses options that make no sense together, with the reason."""

from distkge.errors import UserError
from distkge.models import Model
from distkge.options import JobOptions, TrainOptions


def check(options: TrainOptions, job: JobOptions, model: Model) -> None:
    name, exact = type(model).__name__, options.negatives == "all"
    sampled = options.degree_negatives or job.local_negatives or job.negative_pool
    faults = {
        f"{name} has no reverse_query, so it needs --reciprocal": (
            not options.reciprocal and not model.defines("reverse_query")
        ),
        f"{name} cannot score all relations at once, so it takes no --relation-prediction;"
        " DistMult, ComplEx and TransE do": (
            options.relation_prediction and not model.defines("relation_query")
        ),
        f"--negatives all is for the softmax loss; give the {options.loss} loss a number": (
            exact and options.loss != "softmax"
        ),
        "--negatives all draws nothing, so it takes no --mask known, --degree-negatives,"
        " --local-negatives or --negative-pool": exact and (sampled or options.mask == "known"),
        "the reconstruction loss counts every cell alike, so it takes no --mask known or"
        " --degree-negatives": (
            options.loss == "reconstruction"
            and (options.degree_negatives or options.mask == "known")
        ),
        "the margin loss needs a --margin above 0": options.loss == "margin"
        and options.margin <= 0,
        "--freeze keeps the rows of --init-from, which is not given": (
            options.freeze and not options.init_from
        ),
    }
    for message, found in faults.items():
        if found:
            raise UserError(message)
