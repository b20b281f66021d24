"""Running a policy: for a number of steps in the workers, or for whole episodes in the caller."""
