"""Which of a model's modules are in training mode, for one executor.

A training model and an inference model may share a module, which the program switches with
`train()` and `eval()` as it goes from one to the other. Each executor follows the modes, except
that it ignores a switch of the whole module away from its own kind.
"""

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

# For inference and for training: the modules that executors of that kind have been made of.
_WRAPPED = {False: WeakIdKeyDictionary(), True: WeakIdKeyDictionary()}


class Modes:
    """The modes that one executor runs its modules in."""

    def __init__(self, root: nn.Module, is_training: bool) -> None:
        self._root, self._kind = root, is_training
        _WRAPPED[is_training][root] = None
        self.by_id: dict[int, bool] = {}
        """Each module's mode. It is replaced when one changes, never changed in place."""
        self._modules: list[nn.Module] = []
        self._flags: list[bool] = []
        self.refresh()

    def follow(self) -> None:
        """Takes the changes to the modes of the modules that are known so far."""
        if [module.training for module in self._modules] != self._flags:
            self.refresh()

    def refresh(self, *, as_they_are: bool = False) -> None:
        """Finds the modules again, and their modes. With `as_they_are`, no switch is ignored."""
        before = {} if as_they_are else self.by_id
        modes: dict[int, bool] = {}
        modules = []
        stack = [(self._root, False)]
        while stack:
            module, is_ignored = stack.pop()
            if id(module) in modes:
                continue
            # A part that the other kind of executor wraps is switched for that one.
            is_whole = module is self._root or module in _WRAPPED[not self._kind]
            is_ignored |= is_whole and before.get(id(module)) == self._kind != module.training
            modes[id(module)] = (
                before.get(id(module), self._kind) if is_ignored else module.training
            )
            modules.append(module)
            stack += [(child, is_ignored) for child in module.children()]
        self.by_id, self._modules = modes, modules
        self._flags = [module.training for module in modules]
