"""PopTorch's optimizers. None is built yet: making one raises an error that says so."""

from poptile._inert import RefusedClass

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "RMSprop"]


class SGD(RefusedClass): ...


class Adam(RefusedClass): ...


class AdamW(RefusedClass): ...


class LAMB(RefusedClass): ...


class RMSprop(RefusedClass): ...
