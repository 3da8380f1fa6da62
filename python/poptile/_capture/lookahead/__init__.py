"""Finds out whether running code is sure to raise if a value that it reads is true, or false.

The code is not run. Its bytecode is followed from the read onwards, on the values that its frames
hold. Whatever cannot be followed counts as going on.
"""

from poptile._capture.lookahead.reads import Read, failure

__all__ = ["Read", "failure"]
