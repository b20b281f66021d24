"""The caller's side of the engine."""
