"""The measurements behind docs/performance.rst. Run `python -m benchmarks --help`."""
