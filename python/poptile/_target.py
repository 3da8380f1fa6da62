"""Which chip is simulated. The native module takes a chip as TOML text."""

import os

from poptile import _native
from poptile._errors import Error, suggestion

CHIP_OF_VERSION = {1: "mk1", 2: "mk2", 21: "c600"}
_CHIPS = ("mk1", "mk2", "bow", "c600")
_SMALL_MODEL_TILES = 4


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """True, because programs skip their work otherwise."""
    return True


def ipuHardwareVersion() -> int:
    """1, 2 or 21: the version of the chip that is simulated unless the options name another."""
    name = os.environ.get("POPTORCH_IPU_MODEL_VERSION") or "ipu2"
    for version in CHIP_OF_VERSION:
        if name == f"ipu{version}":
            return version
    raise Error(f"POPTORCH_IPU_MODEL_VERSION must be ipu1, ipu2 or ipu21, but is {name!r}")


def targetToml(target: str | os.PathLike[str] = "mk2") -> str:
    """A chip with all its keys, to edit and give to `Options.target` as a file."""
    return _native.whole_target(target_text(target))


def target_text(target: str | os.PathLike[str]) -> str:
    """The chip that a name or a file gives."""
    if target in _CHIPS:
        return f'base = "{target}"\nname = "{target}"\n'
    if not isinstance(target, str | os.PathLike) or not os.path.exists(target):
        raise Error(
            f"the target `{target}` is none of {', '.join(_CHIPS)}, and cannot be read as a file"
            + suggestion(str(target), _CHIPS)
        )
    return _native.read_target(os.fspath(target))


def default_target_text(offline_version: int | None) -> str:
    """The chip of an offline target, or else the one that the environment asks for."""
    if offline_version is not None:
        return target_text(CHIP_OF_VERSION[offline_version])
    chip = CHIP_OF_VERSION[ipuHardwareVersion()]
    is_small, is_full = _is_set("POPTORCH_SMALL_IPU_MODEL"), _is_set("POPTORCH_IPU_MODEL")
    if is_small and not is_full:
        return f'base = "{chip}"\nname = "small {chip}"\ntiles = {_SMALL_MODEL_TILES}\n'
    return target_text(chip)


def _is_set(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    if value not in ("0", "1"):
        raise Error(f"{variable} must be 0 or 1, but is {value!r}")
    return value == "1"
