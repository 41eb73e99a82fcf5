"""The errors that entry points print as one line."""


class InputError(ValueError):
    """An error in input that the user can fix. The message names the file or key, the cause and the remedy."""


class Preempted(Exception):
    """The process was asked to end, and has saved its work."""
