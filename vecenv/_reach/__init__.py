"""What code names and objects hold. Only a save, a load, a rollout or a restart looks at that."""
