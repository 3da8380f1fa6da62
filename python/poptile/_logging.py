"""The two log levels, on Python's `logging`.

The front logs to "poptile". The native module logs to "poptile.backend.ir", ".session" and
".device", whose parent always has a level of its own.
"""

import logging
import os
import sys

from poptile import _native

# Each name's number in PopTorch and in the native module, and its level in `logging`.
_BACKEND_LEVELS = {
    "TRACE": (0, 5),
    "DEBUG": (1, logging.DEBUG),
    "INFO": (2, logging.INFO),
    "WARN": (3, logging.WARNING),
    "ERR": (4, logging.ERROR),
    "CRITICAL": (5, logging.CRITICAL),
    "OFF": (6, logging.CRITICAL + 1),
}
_LEVELS = {name: level for name, level in _BACKEND_LEVELS.items() if name != "CRITICAL"}
_LEVEL_OF_NUMBER = dict(_LEVELS.values())

logger = logging.getLogger("poptile")
backend_logger = logger.getChild("backend")
_already_logged: set[str] = set()


def setLogLevel(level: str | int) -> None:
    """Sets the front's level: TRACE 0, DEBUG 1, INFO 2, WARN 3, ERR 4 or OFF 6."""
    if isinstance(level, int) and not isinstance(level, bool):
        if level not in _LEVEL_OF_NUMBER:
            valid = ", ".join(f"{number} ({name})" for name, (number, _) in _LEVELS.items())
            raise ValueError(f"Invalid log level integer {level}. Valid values are {valid}")
        logger.setLevel(_LEVEL_OF_NUMBER[level])
    elif isinstance(level, str) and level in _LEVELS:
        logger.setLevel(_LEVELS[level][1])
    else:
        *names, last = sorted(_LEVELS)
        valid = f"{', '.join(names)} and {last}"
        raise ValueError(f"Unknown log level: {level}. Valid values are {valid}")


def setPopartLogLevel(level: str) -> None:
    """Sets the level of the compiler and the simulator, by name."""
    if not isinstance(level, str) or level not in _BACKEND_LEVELS:
        raise ValueError(f"Level must be one of {', '.join(_BACKEND_LEVELS)}")
    number, python_level = _BACKEND_LEVELS[level]
    backend_logger.setLevel(python_level)
    _native.set_log_sink(_log_native_line, number)


def log_once(message: str, level: int = logging.WARNING) -> None:
    """Logs `message`, unless this process has done so before."""
    if message not in _already_logged and logger.isEnabledFor(level):
        _already_logged.add(message)
        logger.log(level, "%s", message)


def log_no_effect(name: str, reason: str) -> None:
    """Says once that a part of PopTorch is accepted without effect."""
    log_once(f"{name} has no effect: {reason}")


def _log_native_line(component: str, number: int, line: str) -> None:
    backend_logger.getChild(component).log(_LEVEL_OF_NUMBER[number], "%s", line)


class _FallbackHandler(logging.Handler):
    """Prints to standard error for as long as the program has set up no handler of its own.

    `logging.lastResort` would drop everything below a warning.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers):
            return
        level = "TRACE" if record.levelno < logging.DEBUG else record.levelname
        try:
            print(f"[{record.name}] {level}: {self.format(record)}", file=sys.stderr)
        except Exception:
            self.handleError(record)


def read_level_from_environment() -> None:
    """A wrong value gives a warning, since a log level is no reason for an import to fail."""
    if level := os.environ.get("POPTORCH_LOG_LEVEL"):
        try:
            setLogLevel(int(level) if level.isdecimal() else level)
        except ValueError as error:
            logger.warning("POPTORCH_LOG_LEVEL is ignored. %s", error)


logger.addHandler(_FallbackHandler())
setPopartLogLevel("WARN")
if logger.level == logging.NOTSET:
    setLogLevel("WARN")
read_level_from_environment()
