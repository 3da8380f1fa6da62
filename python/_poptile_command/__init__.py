"""The `poptile` command, as the wheel installs it.

It stands outside the package, whose import would take seconds for a PyTorch that it does not need.
"""

import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def main() -> int:
    package = find_spec("poptile")
    spec = package and PathFinder.find_spec("poptile._native", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        sys.exit("error: the poptile package is damaged; install it again")
    native = module_from_spec(spec)
    spec.loader.exec_module(native)
    # The command does not return to Python until it is done, so Python could not act on Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return int(native.main(sys.argv))
