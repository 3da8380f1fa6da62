"""Seeded random PyTorch programs, held to eager PyTorch.

| Module | Job |
|---|---|
| `templates`, `fields`, `draft`, `generator` | Write a program, one statement at a time |
| `loops`, `masks` | Write loops that end on a value, and steps on shapes that depend on data |
| `rehearsal`, `expectation` | Ask PyTorch for its results, and whether only those are right |
| `judge`, `shrinking`, `trial` | Run it on simulated chips, and report a fault |
"""
