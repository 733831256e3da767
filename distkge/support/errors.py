"""Errors that the command line reports in one line, with no traceback."""


class UserError(Exception):
    """A mistake in the user's input or options. The message names the cause and the fix."""


class TrainingError(Exception):
    """A run that cannot go on, such as one whose loss is no longer finite."""


# The errors that pass from one process to another, by name.
_SHARED = {kind.__name__: kind for kind in (UserError, OSError, TrainingError)}
EXPECTED = tuple(_SHARED.values())


def summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def encode(error: Exception) -> tuple[str, str]:
    return next(name for name, kind in _SHARED.items() if isinstance(error, kind)), str(error)


def decode(name: str, message: str) -> Exception:
    return _SHARED[name](message)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after its state was saved."""

    def __init__(self, signal: int) -> None:
        super().__init__("interrupted and saved; the same command resumes the run")
        self.signal = signal
