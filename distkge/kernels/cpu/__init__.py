"""numba kernels. `distkge.kernels.reference` says what each one computes."""

from distkge.kernels.cpu.comparators import exact_scores, pairwise
from distkge.kernels.cpu.elementwise import cubes, paired, times
from distkge.kernels.cpu.ranking import count_rivals
from distkge.kernels.cpu.rows import update_rows
from distkge.kernels.cpu.softmax import dot_logsumexp
from distkge.kernels.reference import fuses_softmax

__all__ = [
    "count_rivals",
    "cubes",
    "dot_logsumexp",
    "exact_scores",
    "fuses_softmax",
    "paired",
    "pairwise",
    "times",
    "update_rows",
]
