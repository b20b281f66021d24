"""Workers that are actors on a Ray cluster."""

from __future__ import annotations

import copy
import multiprocessing
import os
from collections.abc import Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

from vecenv._engine import wire
from vecenv._engine.host import Host, new_board
from vecenv._engine.messages import FeatureRequest, Reply, Request
from vecenv._engine.shard.shard import Shard
from vecenv._engine.streams import Origin, new_origin
from vecenv._engine.workers.base import DEFAULT_STARTUP_TIMEOUT, Backend, Worker
from vecenv._engine.workers.ray_nodes import NodeDealer
from vecenv._wording import import_extra, name_envs
from vecenv.errors import WorkerDiedError

# An actor that reserves nothing at all is placed at random, whatever its strategy: hence one byte.
_SPREAD = {"memory": 1, "scheduling_strategy": "SPREAD"}
# Ray would apply a retried step twice, and restart an actor with none of its envs.
_FIXED_OPTIONS = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 1}


class ShardActor:
    """Takes and gives bytes, which also keeps Ray from handing out read-only arrays."""

    def load(self, pickled: bytes, origin: Origin, worker_key: tuple[int, ...]) -> bytes:
        self._shard, greeting = wire.unpickle_shard(pickled)
        if self._shard:
            self._shard.settle_in(Host(new_board(), origin=origin, worker_key=worker_key))
        return greeting

    def answer(self, message: bytes, attachment: bytes | None = None) -> bytes:
        assert self._shard
        reply = wire.answer(self._shard, message, attachment)
        if self._shard.envs.closed:
            self._shard.envs.drop_envs()
        return reply


def _session(ray: Any) -> object:
    """Tells the connections of one process apart: an actor's handle is good only in its own."""
    # After `ray.shutdown()`, almost any other call would quietly start a new Ray.
    if not ray.is_initialized():
        return None
    if ray.util.client.ray.is_connected():
        # On `ray://`, each of the two ids would cost a round trip. There is one such object for
        # each connection.
        return ray.util.client.ray.get_context().client_worker
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


class RayWorker(Worker):
    """The caller's handle on one actor."""

    def __init__(
        self, ray: Any, actor: Any, greeting: Any, startup_timeout: float, needs: str
    ) -> None:
        self.actor, self.board = actor, new_board()
        self.pending = greeting
        self._ray, self._session = ray, _session(ray)
        self._startup_timeout = startup_timeout
        self._startup_deadline: float | None = monotonic() + startup_timeout
        self._needs = needs
        self._death: str | None = None

    @property
    def busy(self) -> bool:
        return self.pending is not None

    @property
    def connected(self) -> bool:
        return _session(self._ray) == self._session

    def send(self, message: tuple[Any, ...]) -> None:
        # With no connection the worker only counts as busy, until `failure` reports why.
        self.pending = self.actor.answer.remote(*message) if self.connected else False

    def receive(self, timeout: float) -> Reply | None:
        if self._death or not self.connected:
            return None
        try:
            message = self._ray.get(self.pending, timeout=timeout)
        except self._ray.exceptions.GetTimeoutError:
            return None
        except self._ray.exceptions.RayError as error:
            self._death = str(error)
            return None
        self.pending = self._startup_deadline = None
        return wire.decode_reply(message)

    def failure(self, env_ids: Sequence[int]) -> BaseException | None:
        if self._death or not self.connected:
            return WorkerDiedError(env_ids, None, self._death or "Ray has been shut down.")
        if self._startup_deadline and monotonic() > self._startup_deadline:
            return multiprocessing.TimeoutError(
                f"Ray did not start the actor of {name_envs(env_ids)} within "
                f"{self._startup_timeout} s. It asks for {self._needs}; the cluster has "
                f"{self._ray.available_resources()} free. Ask for less, add nodes, or raise "
                "`startup_timeout`."
            )
        return None

    def kill(self) -> None:
        if self.connected:
            self._ray.kill(self.actor)


class RayBackend(Backend):
    """Connects to Ray, or starts it, and places the actors on its nodes."""

    shares_boards = False

    def __init__(
        self,
        actor_options: Mapping[str, Any] | None = None,
        startup_timeout: float = DEFAULT_STARTUP_TIMEOUT,
        per_core: bool = True,
        joins_any_cluster: bool = False,
    ) -> None:
        if fixed := sorted(_FIXED_OPTIONS.keys() & (actor_options or {})):
            raise ValueError(
                f"`actor_options` cannot set {fixed}: each step must run once, and in order. "
                'Use on_failure="restart" to survive failures.'
            )
        if not startup_timeout > 0:
            raise ValueError(f"`startup_timeout` must be positive, got {startup_timeout!r}.")
        self._ray: Any = import_extra("ray", "ray")
        self._given = dict(actor_options or {})
        self._joins_any_cluster = joins_any_cluster
        self._startup_timeout = startup_timeout
        self._per_core = per_core
        self.workers: dict[int, RayWorker] = {}
        self._started = 0
        self._dealer = NodeDealer(self._ray)
        self._attached: tuple[bytes | None, Any] = None, None
        """The last attachment, and where Ray's object store has it."""
        self._origin = new_origin()

    @property
    def can_start(self) -> bool:
        return _session(self._ray) == self._session

    def prepare(self, num_members: int, num_workers: int | None) -> int:
        ray = self._ray
        if not ray.is_initialized():
            if os.environ.get("RAY_ADDRESS") or self._joins_any_cluster:
                ray.init()
            else:
                os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
                ray.init(address="local", include_dashboard=False)
        # In a Tune trial, any strategy of ours would take the actors out of the trial's group.
        group = ray.util.get_current_placement_group()
        if group and not ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
            group = None
        # A placement group may have no memory in its bundles, not even that byte.
        placement = {} if group or "scheduling_strategy" in self._given else _SPREAD
        self._options: dict[str, Any] = {"num_cpus": 0, **placement, **self._given}
        self._deals_out = not group and self._given.keys() <= {"runtime_env"}
        self._actor_class = ray.remote(**self._options, **_FIXED_OPTIONS)(ShardActor)
        self._session = _session(ray)
        if num_workers or not self._per_core:
            return num_workers or num_members
        bundles = group.bundle_specs if group else [ray.cluster_resources()]
        places = sum(bundle.get("CPU", 0) for bundle in bundles) // (self._options["num_cpus"] or 1)
        return max(1, min(num_members, int(places)))

    def start(self, index: int, shard: Shard) -> Worker:
        pickled = wire.pickle_shard(shard, is_local=False)
        if index in self.workers:
            self.workers[index].kill()
        self._started += 1
        actor = self._placed_actor_class(index).remote()
        greeting = actor.load.remote(pickled, self._origin, (index, self._started))
        needs = str({key: value for key, value in self._options.items() if key != "runtime_env"})
        self.workers[index] = RayWorker(self._ray, actor, greeting, self._startup_timeout, needs)
        return self.workers[index]

    def _placed_actor_class(self, index: int) -> Any:
        if self._deals_out and (
            strategy := self._dealer.strategy_for(index, index in self.workers)
        ):
            return self._actor_class.options(scheduling_strategy=strategy)
        return self._actor_class

    def encode(self, request: Request) -> tuple[Any, ...]:
        if not (isinstance(request, FeatureRequest) and request.attachment and self.can_start):
            return (wire.encode_request(request, forked=False, is_local=False),)
        if self._attached[0] is not request.attachment:
            self._attached = request.attachment, self._ray.put(request.attachment)
        bare = copy.copy(request)
        bare.attachment = None
        return *self.encode(bare), self._attached[1]

    def wait(self, workers: Iterable[Any], timeout: float) -> Iterable[Worker]:
        if not self.can_start:
            return list(workers)
        by_reference = {worker.pending: worker for worker in workers}
        references = list(by_reference)
        ready, _ = self._ray.wait(references, timeout=timeout)
        if ready and len(references) > 1:
            ready, _ = self._ray.wait(references, num_returns=len(references), timeout=0)
        return [by_reference[reference] for reference in ready]

    def stop(self, patience: float) -> None:
        for worker in self.workers.values():
            worker.kill()
        super().stop(patience)
