"""Timing envs: for `profile`, for the choice of a backend, and for the benchmarks."""
