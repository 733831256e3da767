"""Refuses options that make no sense together, with the reason."""

from distkge.models import Model
from distkge.models.losses import LOSSES, OwnLoss
from distkge.options import TrainOptions
from distkge.support.console import say
from distkge.support.errors import UserError


def check(options: TrainOptions, model: Model) -> None:
    name, exact = type(model).__name__, options.negatives == "all"
    sampled = (
        options.own_negatives
        or options.degree_negatives
        or options.local_negatives
        or options.negative_pool
    )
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
        "--negatives all draws nothing, so it takes no --mask known, and no other option for"
        " negatives": exact and (sampled or options.anchor_negative or options.mask == "known"),
        "the reconstruction loss counts every cell alike, so it takes no --mask known,"
        " --own-negatives, --anchor-negative or --degree-negatives": (
            options.loss == "reconstruction"
            and (
                options.own_negatives
                or options.anchor_negative
                or options.degree_negatives
                or options.mask == "known"
            )
        ),
        "the margin loss needs a --margin above 0": options.loss == "margin"
        and options.margin <= 0,
        "--freeze and --keep-entities keep the rows of --init-from, which is not given": (
            (options.freeze or options.keep_entities) and not options.init_from
        ),
        "a run holds no code, so name this one's loss: --loss FILE.py:" + options.loss[7:]: (
            options.loss not in LOSSES and not isinstance(options.loss, OwnLoss)
        ),
        "a loss of your own is given no weights, so it takes no --own-negatives": (
            options.loss not in LOSSES and options.own_negatives
        ),
    }
    for message, found in faults.items():
        if found:
            raise UserError(message)
    idle = {
        "--temperature": options.temperature != 1 and options.loss != "self-adversarial",
        "--negative-weight": options.negative_weight != 1 and options.loss != "logistic",
        "--margin": options.margin and not model.is_distance and options.loss != "margin",
        "--no-correction": not options.correction and options.loss != "softmax",
    }
    for flag in filter(idle.get, idle):
        say(f"{flag} has no effect on {name} with the {options.loss} loss")
