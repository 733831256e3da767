"""The kernels for NVIDIA GPUs, in Triton. `reference.py` says what each one computes.

None of them waits for the device or autotunes, so all can be captured in a CUDA graph.
"""

from distkge.kernels.gpu.messages import add_rows, pack_rows, unpack_rows
from distkge.kernels.gpu.products import pairwise
from distkge.kernels.gpu.ranking import count_higher, exact_scores
from distkge.kernels.gpu.rows import update_rows
from distkge.kernels.gpu.softmax import dot_logsumexp, fuses_softmax
from distkge.kernels.reference import cubes, paired
from distkge.models.algebra import times  # torch.compile fuses these
