"""Whole episodes: their classes, recording them, and running a policy for them."""
