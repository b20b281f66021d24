"""Checkpoints. `api` is what users call, and `capture` takes the state of one env."""
