"""Batches of values and infos. Nothing here knows of workers."""
