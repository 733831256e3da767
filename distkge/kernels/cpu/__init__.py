"""numba kernels. `distkge.kernels.reference` says what each one computes."""

from distkge.kernels.cpu.comparators import exact_scores, pairwise
from distkge.kernels.cpu.elementwise import cubes, paired, times
from distkge.kernels.cpu.messages import add_rows, pack_rows, unpack_rows
from distkge.kernels.cpu.ranking import count_higher
from distkge.kernels.cpu.rows import update_rows
from distkge.kernels.cpu.softmax import dot_logsumexp
from distkge.kernels.reference import fuses_softmax
