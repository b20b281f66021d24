"""What a front holds: the core of a pool, and a part for each way to use it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from vecenv._engine.messages import EnvFn
from vecenv._engine.pool.core import Config, Core, Planner
from vecenv._engine.pool.env_calls import EnvCalls
from vecenv._engine.pool.first_ready import FirstReady
from vecenv._engine.pool.lockstep import LockStep
from vecenv._engine.pool.selection import Selection
from vecenv._engine.pool.state import AsyncState
from vecenv._engine.workers.base import Backend


class Pool:
    """Resets, steps and calls envs that are split among workers. `owner` names the front."""

    def __init__(
        self,
        owner: str,
        env_fns: Iterable[EnvFn],
        backend: Backend,
        planner: Planner,
        config: Config,
    ) -> None:
        self.core = core = Core(owner, env_fns, backend, planner, config)
        self.lockstep, self.first_ready = LockStep(core), FirstReady(core)
        self.calls = EnvCalls(core)
        self.backend, self.config, self.plan = backend, config, core.plan
        self.num_members, self.num_rows = core.num_members, core.num_rows
        self.num_workers, self.everyone = core.num_workers, core.everyone
        self.has_single_envs = config.dialect.kind.has_one_row
        self.in_halves, self.require_not_underway = core.in_halves, core.require_not_underway
        self.close, self.discard = core.close, core.lifetime.discard

    @property
    def state(self) -> AsyncState:
        return self.core.machine.state

    @property
    def closed(self) -> bool:
        return self.core.machine.closed_because is not None

    @property
    def members(self) -> list[Any]:
        """Only for a pool in the caller's process, as is `envs`."""
        return [member for shard in self.core.shards for member in shard.envs.members]

    @property
    def envs(self) -> list[Any]:
        """With no workers it is the shard's own list, to whose items the caller may assign."""
        lists = [shard.envs.envs for shard in self.core.shards]
        return list(itertools.chain(*lists)) if self.backend.has_workers else lists[0]

    def select(self, env_ids: Any) -> Selection:
        self.core.machine.require_open()
        return self.core.selector.select(env_ids)

    def observations(self) -> Any:
        """The latest. They are copied only if a batch that the caller holds shares their memory."""
        return self.core.buffers.batch(copy=bool(self.core.buffers.block[0]))

    def __reduce__(self) -> tuple[Callable[..., Pool], tuple[Any, ...]]:
        owner = self.core.owner
        if self.backend.has_workers:
            raise TypeError(f"A {owner} cannot be pickled or copied. Use `vecenv.save_state`.")
        from vecenv._checkpoint.pool import reduce_pool

        return reduce_pool(self)
