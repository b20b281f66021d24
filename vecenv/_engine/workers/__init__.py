"""Places to run a shard. Workers know processes, and nothing of reinforcement learning."""
