"""The rare ops that are recorded through PyTorch's own decompositions."""

from pathlib import Path

_LINES = Path(__file__).with_name("decomposed_ops.txt").read_text(encoding="utf-8").splitlines()
OPS = {f"aten.{line}" for line in _LINES if line and not line.startswith("#")}
