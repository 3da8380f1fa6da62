"""The chip's floating-point arithmetic. docs/half-precision.md describes it."""

from collections.abc import Iterable
from typing import Literal, Self, get_args

import torch

from poptile._errors import Error
from poptile._option_group import OptionGroup, checked_flag

_Overflow = Literal["saturate", "nan", "ieee"]
_COMPUTE_TYPES = torch.float32, torch.float16, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


class PrecisionOptions(OptionGroup):
    """`Options.Precision`."""

    enable_floating_point_exceptions = False
    enable_stochastic_rounding = False
    overflow: _Overflow = "saturate"
    partials_type = torch.float32
    compute_type = torch.float32
    keep_float32: tuple[str, ...] = ()
    keep_float16: tuple[str, ...] = ()

    def setComputeType(
        self, dtype: torch.dtype, keep_float32: Iterable[str] = (), keep_float16: Iterable[str] = ()
    ) -> Self:
        """With `float16`, runs a `float32` model in that. Inputs and outputs keep their dtypes.

        What the model itself casts to `float32` stays in it, as after `model.half()`. With
        `float8_e4m3fnuz` or `float8_e5m2fnuz`, products also take their operands in that format.

        `keep_float32` exempts ops by their name in the `ir` stage, and modules by their path.
        `keep_float16` likewise exempts products from 8 bits.
        """
        if dtype not in _COMPUTE_TYPES:
            raise Error(
                "setComputeType takes torch.float32 or torch.float16, or the chip's "
                f"torch.float8_e4m3fnuz or torch.float8_e5m2fnuz, but got {dtype!r}"
            )
        return self._set(
            compute_type=dtype,
            keep_float32=_names("keep_float32", keep_float32),
            keep_float16=_names("keep_float16", keep_float16),
        )

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """Makes an invalid operation, a division by zero or an overflow raise an `Error`."""
        enabled = checked_flag("enableFloatingPointExceptions", enabled)
        return self._set(enable_floating_point_exceptions=enabled)

    def enableStochasticRounding(self, enabled: bool) -> Self:
        """Rounds `float16` results up or down at random, without bias, as `randomSeed` fixes."""
        enabled = checked_flag("enableStochasticRounding", enabled)
        return self._set(enable_stochastic_rounding=enabled)

    def setOverflow(self, overflow: _Overflow) -> Self:
        """What too large a `float16` result becomes: 65504, NaN, or infinity as in PyTorch."""
        if overflow not in get_args(_Overflow):
            raise Error(f'setOverflow takes "saturate", "nan" or "ieee", but got {overflow!r}')
        return self._set(overflow=overflow)

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        """The type of the running sums of `float16` matrix products and convolutions."""
        if dtype not in (torch.float32, torch.float16):
            raise Error(f"setPartialsType takes torch.float32 or torch.float16, but got {dtype!r}")
        return self._set(partials_type=dtype)


def _names(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) else None
    if names is None or isinstance(given, str) or not all(isinstance(it, str) for it in names):
        raise Error(f"{argument} takes a list of names, but got {given!r}")
    return names
