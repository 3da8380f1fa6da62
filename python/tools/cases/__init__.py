"""The cases that `op_cases.py` writes, by family."""
