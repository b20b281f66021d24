"""Running a policy: for a number of steps in the workers, or for whole episodes in the caller.

Both ways share `signature` (what a policy takes and returns), `actions`, `memory` and `extras`.

`rollout` checks the arguments, and `rollout_in_caller` sends the `rollout_requests` to each
worker, where `rollout_in_worker` takes the steps and keeps them in a `step_log`. For a worker
process, `sending` pickles the policy, `policy_copy` unpickles it, and `trial` tests it for state.

`collect` chooses one of the `goals` and a `loop`, which an `episode_stream` runs under `for` or
`async for`. The loop asks the `actor` for actions, and the `builder` assembles the episodes.
"""
