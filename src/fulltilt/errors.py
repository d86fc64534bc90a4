"""Errors whose message is written for the user: it names the file, the cause and the fix."""


class FulltiltError(Exception):
    """A failure that the command line reports without a traceback."""

    exit_status = 1


class InputError(FulltiltError, ValueError):
    """The data, the model or a setting cannot be used as given."""

    exit_status = 2


class DivergedError(FulltiltError):
    """The loss or the weights stopped being finite at `step`. The model holds its last good weights."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message, step)
        self.step = step

    def __str__(self) -> str:
        return str(self.args[0])


class WorkerError(FulltiltError):
    """Another worker died or got stuck. The run can be resumed from its last checkpoint."""


class KernelError(FulltiltError):
    """A user's kernel did something wrong as it ran, such as a write out of bounds."""


def describe(error: BaseException) -> str:
    """Another library's exception on one line, to quote as the cause in a message of ours."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
