"""The errors that users catch."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class Error(Exception):
    """A failure of Poptile.

    Attributes:
        type: The kind of failure, under PopTorch's name for it.
        message: What went wrong, with no context in it.
        location: The contexts that the error passed through, one a line, innermost first.
    """

    def __init__(
        self, message: str, *, type: str = "poptorch_py_error", location: str = ""
    ) -> None:
        # Unpickling calls the class with `args` and then restores the attributes, so a subclass
        # must be constructible from the message alone.
        super().__init__(message)
        self.type = type
        self.message = message
        self.location = location

    def __str__(self) -> str:
        contexts = "".join(f"\n  in {context}" for context in self.location.splitlines())
        return f"{self.type}: {self.message}{contexts}"


class DoesNotFitError(Error):
    """A program needs more memory than a tile has."""


class SharedMemoryError(Error):
    """A call writes to a tensor that shares memory with another of its tensors."""


class RecoverableError(Error):
    """A device fault that a reset cures.

    Attributes:
        recovery_action: "IPU_RESET", "LINK_RESET", "PARTITION_RESET" or "FULL_RESET".
    """

    def __init__(
        self,
        message: str,
        *,
        type: str = "poplar_recoverable_runtime_error",
        location: str = "",
        recovery_action: str = "FULL_RESET",
    ) -> None:
        super().__init__(message, type=type, location=location)
        self.recovery_action = recovery_action

    def __str__(self) -> str:
        return f"{super().__str__()}\nRecovery action: {self.recovery_action}"


class UnrecoverableError(Error):
    """A device fault that takes the chip out of service."""

    def __init__(
        self, message: str, *, type: str = "poplar_unrecoverable_runtime_error", location: str = ""
    ) -> None:
        super().__init__(message, type=type, location=location)


def not_built(name: str) -> Error:
    """The error for a part of PopTorch that would change the outcome, and that Poptile lacks."""
    return Error(f"{name} is not built yet in Poptile")


def from_native(
    kind: str, message: str, contexts: Sequence[str], recovery_action: str | None = None
) -> Error:
    """The error for a failure of the native module, which calls this."""
    location = "\n".join(contexts)
    if kind == "runtime":
        return Error(message, type="poplar_application_runtime_error", location=location)
    if kind != "device":
        make = DoesNotFitError if kind == "does_not_fit" else Error
        return make(message, type="poptorch_cpp_error", location=location)
    if recovery_action is None:
        return UnrecoverableError(message, location=location)
    error = RecoverableError(message, location=location, recovery_action=recovery_action)
    if recovery_action == "LINK_RESET":
        error.type = "poplar_link_error"
    return error


@contextmanager
def error_context(context: str) -> Iterator[None]:
    """Adds `context` to the location of an error that leaves the block.

    The stack lives in the error, so nothing is left over for the next one.
    """
    try:
        yield
    except Error as error:
        error.location = f"{error.location}\n{context}" if error.location else context
        raise


def suggestion(name: str, valid: Iterable[str]) -> str:
    """The end of a message about a misspelt name. It is empty if no valid one is near."""
    nearest = difflib.get_close_matches(name, list(valid), n=1)
    return "".join(f"; the nearest is `{other}`" for other in nearest)
