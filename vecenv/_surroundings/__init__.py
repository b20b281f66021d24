"""What lies around an env or a policy: the global generators, and the data that its code can reach.

Random streams, checkpoints and rollouts all need to find these. Nothing here knows of workers.
"""
