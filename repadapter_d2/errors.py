"""The one error type for what the user can mend."""


class UserError(Exception):
    """Names the file or key and the cause. The command line prints it and exits with 2."""
