"""Errors that the command line reports in one line, with no traceback."""


class UserError(Exception):
    """A mistake in the user's input or options. The message names the cause and the fix."""


class TrainingError(Exception):
    """A run that cannot go on, such as one whose loss is no longer finite."""
