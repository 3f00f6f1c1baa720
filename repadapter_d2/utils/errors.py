"""The error type for what the user can fix, and the two ways in which a run ends early."""


class UserError(Exception):
    """An error that the user can fix. The command line prints its message and exits with 2."""


class Diverged(UserError):
    """The loss or the weights became NaN or infinite."""


class Interrupted(Exception):
    """A signal stopped the job. The arguments are a message and the signal's number."""
