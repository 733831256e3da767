"""Counter-based random numbers: draw i of a key is a hash, so any step can be made at any time."""

import numpy as np
from numba import uint64

from distkge.support.jit import inline


def new_key(random: np.random.Generator) -> int:
    return int(random.integers(1 << 63))


@inline
def bits(key: int, counter: int) -> int:
    """SplitMix64 (Steele et al., 2014), less its lowest bit."""
    x = uint64(key) + uint64(counter) * uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return np.int64((x ^ (x >> uint64(31))) >> uint64(1))  # type: ignore[return-value]


@inline
def fraction(key: int, counter: int) -> float:
    """Uniform on [0, 1)."""
    return (bits(key, counter) >> 11) * 2.0**-52


@inline
def below(limit: int, key: int, counter: int) -> int:
    return int(fraction(key, counter) * limit)
