"""PyTorch's own module and operator suites, run on the tile simulator. See docs/coverage.md."""
