"""The errors that trimnorm raises."""


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command shows no traceback."""


class DivergenceError(RuntimeError):
    """Training has stopped giving finite values. The message says which were at fault."""
