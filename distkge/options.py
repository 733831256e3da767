"""The options of `train`. Each is declared here once, for the command line, TOML and Python."""

from dataclasses import dataclass

from distkge.catalog import MODELS
from distkge.optim import OPTIMIZERS
from distkge.support.declare import option

AUTO = None  # chosen for the model and the graph, in distkge.training.defaults
LOSSES = ("softmax", "logistic", "self-adversarial", "margin", "reconstruction")


@dataclass(frozen=True)
class TrainOptions:
    """What is learnt. A run stores these."""

    model: str = option(
        "complex", f"{', '.join(MODELS)}, or your own as FILE.py:CLASS", word="NAME"
    )
    distance: str = option(
        AUTO,
        "the norm of a distance model",
        choices=("l1", "l2", "moduli"),
        rule="the model's usual one",
    )
    dim: int = option(
        AUTO,
        "floats in an entity's row",
        least=1,
        most=16_384,
        rule="64 to 1,000, by the model and the graph",
    )
    reciprocal: bool = option(AUTO, "give each relation's reverse parameters of its own", rule="on")
    init_scale: float = option(
        AUTO,
        "standard deviation of the initial values",
        above=0,
        rule="0.001; more with matrices, SGD or a distance model",
    )

    loss: str = option(
        AUTO,
        f"{', '.join(LOSSES)}, or your own as FILE.py:NAME",
        word="NAME",
        rule="softmax, or self-adversarial for a distance model",
    )
    margin: float = option(
        AUTO,
        "added to a distance model's scores; the margin loss's gap",
        rule="9 for a distance model; 1 to 3 with the margin or reconstruction loss",
    )
    temperature: float = option(1.0, "sharpness of the self-adversarial weights", least=0)
    negative_weight: float = option(
        1.0, "weight of the negatives in the logistic loss", above=0, word="WEIGHT"
    )
    correction: bool = option(
        AUTO, "scale a sampled softmax up to the number of entities", rule="on"
    )
    regularizer: str = option(
        AUTO,
        "the penalty on embeddings",
        choices=("n3", "l2", "dura"),
        rule="n3, or dura for a model with matrices",
    )
    regularization: float = option(
        AUTO,
        "weight of the regularizer",
        least=0,
        word="WEIGHT",
        rule="by a short trial, or by the graph's density",
    )
    dropout: float = option(
        AUTO,
        "share of embedding values zeroed in a step",
        least=0,
        most=0.95,
        word="SHARE",
        rule="0",
    )
    relation_prediction: float = option(
        AUTO, "weight of a softmax over relations", least=0, word="WEIGHT", rule="0"
    )
    weight_unit: float = option(
        AUTO, "the edge weight that counts as 1", above=0, rule="their mean"
    )
    frequency_weights: bool = option(False, "weigh down edges whose queries are frequent")

    negatives: int | str = option(
        AUTO,
        "negatives for each corrupted side; 'all' is the exact softmax",
        choices=("all",),
        least=1,
        most=1 << 20,
        rule="32 to 1,024, by the model and the graph",
    )
    chunk_size: int = option(
        AUTO,
        "edges that share their negatives",
        least=1,
        word="EDGES",
        rule="as many as the negatives, and at least 64",
    )
    tile_size: int = option(
        AUTO,
        "edges that share a relation's matrix or projection",
        least=1,
        word="EDGES",
        rule="a 64th of the batch",
    )
    mask: str = option(
        AUTO,
        "negatives to ignore: the target, or all known edges",
        choices=("target", "known"),
        rule="target with the softmax, or else known",
    )
    own_negatives: float = option(
        AUTO,
        "share of a chunk's negatives that are its own answers; 0 draws all",
        least=0,
        most=1,
        word="SHARE",
        rule="0.5 to 0.875; 0 on a small graph that is dense, or for a distance model",
    )
    anchor_negative: bool = option(
        AUTO,
        "count a query's given entity as one more negative",
        rule="with a built-in sampled loss, unless the optimizer is SGD",
    )
    degree_negatives: float = option(
        0.0, "share of the draws that go by degree", least=0, most=1, word="SHARE"
    )
    negative_pool: int | None = option(
        None, "most negatives of a worker in a step", least=1, rule="no limit"
    )
    local_negatives: bool = option(False, "draw negatives from the partitions at hand alone")

    epochs: int = option(
        AUTO, "passes over the edges, at most", least=1, rule="10 to 100, by the graph's size"
    )
    batch_size: int = option(
        AUTO,
        "edges in a step, over all workers",
        least=1,
        most=1 << 24,
        word="EDGES",
        rule="2 to 6 times the root of the edges",
    )
    optimizer: str = option(
        AUTO,
        "the optimizer",
        choices=tuple(OPTIMIZERS),
        rule="adagrad, or adam for a distance model's margin or reconstruction loss",
    )
    lr: float = option(
        AUTO, "learning rate", above=0, word="RATE", rule="by the optimizer and the model"
    )
    relation_lr: float = option(
        AUTO, "learning rate of the relations", above=0, word="RATE", rule="by --lr and the model"
    )
    lr_decay: str = option(
        AUTO, "how the rates fall over --epochs", choices=("none", "linear"), rule="linear"
    )
    delay: bool | None = option(
        None, "exchange rows behind the compute, a step late (default: between nodes or GPUs)"
    )
    wire: str = option(
        "bfloat16", "the type in which rows and gradients travel", choices=("bfloat16", "float32")
    )
    seed: int = option(0, "seed of every random choice", least=0, most=2**63 - 1)

    eval_every: int = option(
        AUTO,
        "epochs between validations; 0 for no evaluation",
        least=0,
        word="EPOCHS",
        rule="about ten in a run",
    )
    valid_triples: int = option(
        AUTO, "size of the validation sample", least=1, rule="1,000 to 5,000"
    )
    patience: int = option(
        AUTO,
        "validations with no gain before winding down; 0: never",
        least=0,
        rule="0, or 4 with a level rate",
    )

    init_from: str | None = option(
        None, "start from a run, an export or a table of vectors, matched by name", word="RUN"
    )
    freeze: bool = option(False, "never change the rows that --init-from supplies")
    keep_entities: bool = option(False, "keep, as they are, those of --init-from that DATA lacks")


# The stored options that a resumed run may change.
ADJUSTABLE = ("epochs", "eval_every", "patience")


@dataclass(frozen=True)
class JobOptions:
    """Where and how a run is carried out. These may change whenever it is resumed."""

    workers: int | None = option(
        None, "processes to start on this machine", least=1, most=256, rule="1"
    )
    device: str = option("auto", "a GPU if there is one", choices=("auto", "cpu", "cuda"))
    threads: int | None = option(
        None, "threads of each worker (default: its share of cores, up to 16)", least=1, most=1024
    )
    memory: str | None = option(
        None,
        "memory of each worker on its device, such as 16GB (default: most of what is free)",
        word="SIZE",
    )
    partitions: int | None = option(
        None,
        "entity partitions, an even number for each worker; beyond two, the idle ones are parked",
        least=2,
        most=4096,
        rule="the fewest that fit",
    )
    scratch: str | None = option(
        None, "a local folder for parked partitions", word="FOLDER", rule="TMPDIR, or /var/tmp"
    )
    checkpoint_seconds: float = option(300.0, "time between checkpoints", least=0, word="SECONDS")
    link: str | None = option(
        None,
        "a node's bandwidth, such as 25Gbit, to predict an epoch's time on several nodes",
        word="RATE",
    )
    peer_timeout: float = option(
        60.0, "seconds of silence after which a peer is lost", least=2, word="SECONDS"
    )

    overlap: bool | None = option(
        None, "park and fetch partitions behind the compute (default: on a GPU)"
    )
    compile: bool | None = option(
        None, "compile the step on a GPU (default: when the run is long enough to repay it)"
    )
    products: str = option(
        "auto",
        "the type that a CPU multiplies in; auto is bfloat16 where that is faster",
        choices=("auto", "bfloat16", "float32"),
    )
    plain: bool = option(False, "use plain torch in place of the tuned kernels")
    tensorboard: bool = option(False, "log the curves to RUN/tensorboard")
    quiet: bool = option(False, "print no messages but errors")


# Those that also apply to using a run.
SCORING = ("device", "memory", "plain", "quiet")
