"""The error type for what the user can fix, and the two ways in which a run ends early."""


class UserError(Exception):
    """Names the file or key and the cause. The command line prints it and exits with 2."""


class Diverged(UserError):
    """The loss or the weights became NaN or infinite."""


class Interrupted(Exception):
    """A signal stopped the job. The arguments are a message and the signal's number."""
