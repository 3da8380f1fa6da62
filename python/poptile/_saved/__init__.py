"""Saved executables. The native module stores the program and the weights.

Beside them goes a description in JSON of what a call takes: the signature, the structure of the
outputs, the options and the optimizer. Reading it runs no code, and imports nothing.
"""

from poptile._saved.reading import SavedFile
from poptile._saved.writing import write_file

__all__ = ["SavedFile", "write_file"]
