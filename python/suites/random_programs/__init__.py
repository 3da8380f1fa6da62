"""Seeded random PyTorch programs, held to eager PyTorch.

| Module | Job |
|---|---|
| `templates`, `fields`, `draft`, `generator` | Write a program, one statement at a time |
| `loops` | Write the loops that end on a value |
| `rehearsal`, `expectation` | Ask PyTorch for its results, and whether only those are right |
| `judge`, `shrinking`, `trial` | Run it on simulated chips, and report a fault |
"""
