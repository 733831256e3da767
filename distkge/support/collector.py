"""Python's garbage collector, in a process that is all ours."""

import atexit
import gc


def spare_the_modules() -> None:
    """Make full collections rare, and skip the last one. Young garbage goes as soon as ever.

    Each would walk all that torch and numba have made, for a third of a short command's time.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
