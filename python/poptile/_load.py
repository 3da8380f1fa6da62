"""An executor from a saved file alone."""

import os
from collections.abc import Callable

from poptile._errors import Error, error_context
from poptile._executor import PoplarExecutor
from poptile._options import Options
from poptile._saved import SavedFile
from poptile._settings import differing_settings, settings_of
from poptile.enums import ConnectionType


def load(
    filename: str | os.PathLike[str],
    edit_opts_fn: Callable[[Options], object] | None = None,
    *,
    trusted: bool = False,
) -> PoplarExecutor:
    """Loads a .ptile file with its weights, its optimizer and its generator's state.

    The executor's `model` is a stand-in that holds the weights, and no code of the file runs. With
    `trusted`, it is the saved module instead: unpickling that can run any code. `edit_opts_fn` may
    change the options that leave the program as it is.
    """
    saved = SavedFile(filename)
    with error_context(f"loading {saved.name}"):
        module, options = saved.unpickled() if trusted else (saved.stand_in(), saved.options())
        if options.connection_type is ConnectionType.Never:
            options.connectionType(ConnectionType.Always)
        before = settings_of(options, None, False)
        if edit_opts_fn is not None:
            edit_opts_fn(options)
        if changed := differing_settings(before, settings_of(options, None, False)):
            raise Error(f"edit_opts_fn changes what is compiled in: {changed}")
        optimizer = saved.optimizer(module)
        executor = PoplarExecutor(module, options, optimizer is not None, optimizer)
        if not trusted:
            executor._parameters_of_forward = saved.parameters_of_forward()
        if saved.random_state is not None:
            executor.rng_state = saved.random_state
        executor._device.replica_buffers = saved.replica_buffers
        executor._programs.take(saved, executor._plan(), has_code=trusted)
    return executor
