"""The `poptile` command, as the package installs it."""

import signal
import sys

from poptile import _native


def main() -> int:
    # The command does not return to Python until it is done, so Python could not act on Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)
