"""Model files from the usual tools, each held to its own runtime. See docs/coverage.md."""
