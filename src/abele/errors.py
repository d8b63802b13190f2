"""The errors that the engine raises. Front ends translate them into their own classes."""


class AbeleError(Exception):
    """Something cannot be done. The message names the cause and the cure."""


class CaptureError(AbeleError):
    """The model does something that a static program cannot hold, such as `.item()`."""


class EagerWarning(UserWarning):
    """A function under `abele.compile` runs eagerly. The message names the cause and a cure."""


class Fault(AbeleError):
    """The data made a running step fail, as an index out of range does.

    The state is that of the last finished update, and the program can be run again.
    """


class CompilerError(AbeleError):
    """The C++ compiler is missing, failed or did not finish."""


class JobError(AbeleError):
    """The processes of a job cannot start, or one has ended or gone its own way."""
