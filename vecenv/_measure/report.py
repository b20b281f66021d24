"""What a profile has found: the sums, the text and the advice."""

from __future__ import annotations

import os
from time import perf_counter

import numpy as np

from vecenv._data.values import Array
from vecenv._engine import usable_cores
from vecenv._engine.hooks import OTHER, RESETTING, STEPPING
from vecenv._engine.pool.core import Core
from vecenv._engine.workers.resources import has_gil
from vecenv._measure.stopwatch import IDLE, Reading
from vecenv._wording import import_extra, name_envs

_MOST_ENVS_SHOWN, _MOST_WORKERS_SHOWN = 5, 8
_CALLS_DRAWN = 12


class Report:
    """Complete once the `with` block has ended.

    While the caller is in a call of ours, each worker accounts for an equal share of the time. The
    share of an idle worker is waiting for the slowest, unless all are idle: then it is vecenv's.
    """

    def __init__(self, core: Core, can_roll_out: bool) -> None:
        self._can_roll_out = can_roll_out
        self._owner, self._row_starts, backend = core.owner, core.plan.row_starts, core.backend
        self._lanes = [lane.members for lane in core.scheduler.lanes]
        self._in_caller = not backend.isolates
        self._has_workers, self._machine = backend.has_workers, core.machine
        self._is_first_ready = False
        self.moments: list[float] = []
        """The latest times at which the caller entered a call of ours and left it, in turns."""
        self._started = self._stopped = self._earlier_inside = 0.0
        self._by_member = np.zeros((core.num_members, IDLE))
        self._while_inside = np.zeros(IDLE)
        self._any_busy = self._cpu_seconds = 0.0
        self._busy = np.zeros(len(self._lanes))
        self._first_memory: dict[int, int] = {}
        self._memory: dict[int, int] = {}
        self._changes: dict[int, list[Array]] = {}

    # Adding up

    @property
    def is_inside(self) -> bool:
        """Whether the caller is in a call of ours now."""
        return len(self.moments) % 2 == 1

    def start(self) -> None:
        self._started = perf_counter()

    def stop(self) -> None:
        self._stopped = perf_counter()
        if self.is_inside:
            self.moments.append(self._stopped)
        self._is_first_ready |= bool(self._machine.underway)

    def add(self, readings: dict[int, Reading], asked_at: float) -> None:
        now = perf_counter()
        moments = np.array([*self.moments, now] if self.is_inside else self.moments)
        spent = np.zeros(len(moments))
        spent[1::2] = moments[1::2] - moments[::2]
        inside = np.cumsum(spent)

        def inside_between(times: Array) -> Array:
            return np.diff(np.interp(times, moments, inside) if len(moments) else times * 0)

        edges = [np.zeros((0, 2))]
        for worker, reading in readings.items():
            members = self._lanes[worker]
            self._by_member[members.start : members.stop] += reading.seconds[:, :IDLE]
            self._cpu_seconds += reading.cpu_seconds
            self._memory[worker] = reading.memory
            self._first_memory.setdefault(worker, reading.memory)
            # Another machine has another clock.
            offset = 0 if asked_at <= reading.now <= now else asked_at - reading.now
            changes = reading.changes + np.array([offset, 0])
            self._changes[worker] = [*self._changes.get(worker, [])[-1:], changes]
            times, activities = changes[:, 0], changes[:, 1].astype(int)
            self._busy[worker] += np.diff(times)[activities[:-1] != IDLE].sum()
            seconds = np.bincount(activities[:-1], inside_between(times), IDLE + 1)
            self._while_inside += seconds[:IDLE] / len(self._lanes)
            edges.append(np.column_stack([times, np.diff(1 * (activities != IDLE), prepend=0)]))
        merged = np.concatenate(edges)
        times, steps = merged[np.argsort(merged[:, 0], kind="stable")].T
        self._any_busy += inside_between(times)[np.cumsum(steps)[:-1] > 0].sum()
        self._is_first_ready |= bool(self._machine.underway)

        # The next readings begin after `asked_at`. A few earlier calls are kept for the picture.
        if not self._stopped:
            kept = max(0, int(np.searchsorted(moments, asked_at)) // 2 - 2 * _CALLS_DRAWN)
            self._earlier_inside += spent[: 2 * kept].sum()
            del self.moments[: 2 * kept]

    # Results

    @property
    def step_seconds(self) -> Array:
        """Each env's total. The rows of one game or inner vector env share its time equally."""
        return self._by_row(STEPPING)

    @property
    def reset_seconds(self) -> Array:
        """The same for resets, autoresets included."""
        return self._by_row(RESETTING)

    @property
    def caller_seconds(self) -> float:
        """The time outside our calls."""
        inside = sum(self.moments[1::2]) - sum(self.moments[: len(self.moments) // 2 * 2 : 2])
        return float(self._wall - inside - self._earlier_inside)

    @property
    def _wall(self) -> float:
        return max((self._stopped or perf_counter()) - self._started, 1e-9)

    def _by_row(self, activity: int) -> Array:
        rows = np.diff(self._row_starts)
        return np.repeat(self._by_member[:, activity] / rows, rows)

    def _split(self) -> dict[str, float]:
        caller, busy = self.caller_seconds, self._while_inside
        any_busy = min(max(self._any_busy, busy.sum()), self._wall - caller)
        return {
            "caller": caller,
            "stepping": busy[STEPPING],
            "resetting": busy[RESETTING],
            "other": busy[OTHER],
            "waiting": max(0.0, any_busy - busy.sum()),
            "vecenv": self._wall - caller - any_busy,
        }

    def __repr__(self) -> str:
        workers = f" on {len(self._lanes)} workers" if len(self._lanes) > 1 else ""
        lines = [f"{self._owner}, {self._row_starts[-1]} envs{workers}: {self._wall:.2f} s", ""]
        for part, seconds in self._split().items():
            if seconds or part != "other":
                lines.append(f"{_PARTS[part]:<32}{seconds:8.2f} s{seconds / self._wall:6.0%}")
        return "\n".join(
            [*lines, "", *self._env_lines(), "", *self._worker_lines(), "", self._advice()]
        )

    def _env_lines(self) -> list[str]:
        lines = [f"{'slowest envs':<20}{'worker':>8}{'stepping':>12}{'resetting':>12}"]
        totals = self._by_member[:, [STEPPING, RESETTING]]
        for member in np.argsort(-totals.sum(1), kind="stable")[:_MOST_ENVS_SHOWN].tolist():
            name = name_envs(range(*self._row_starts[member : member + 2]))
            worker = next(at for at, members in enumerate(self._lanes) if member in members)
            lines.append(
                f"{name:<20}{worker:8}{totals[member, 0]:10.3f} s{totals[member, 1]:10.3f} s"
            )
        return lines

    def _worker_lines(self) -> list[str]:
        """With many, the busiest, the least busy and the one that has grown most."""
        growth = {
            worker: size - self._first_memory[worker] for worker, size in self._memory.items()
        }
        by_load = np.argsort(-self._busy, kind="stable").tolist()
        shown = {*by_load[: _MOST_WORKERS_SHOWN - 2], *by_load[-1:]}
        shown.update(sorted(growth, key=growth.__getitem__)[-1:])
        if len(by_load) <= _MOST_WORKERS_SHOWN:
            shown = {*by_load}
        memory = "process" if self._in_caller else "memory"
        lines = [f"{'worker':<20}{'busy':>8}{memory:>12}{'growth':>12}"]
        for worker in sorted(shown):
            size, grown = self._memory.get(worker, 0) / 1e6, growth.get(worker, 0) / 1e6
            busy = self._busy[worker] / self._wall
            lines.append(f"{worker:<20}{busy:8.0%}{size:9.0f} MB{grown:+9.0f} MB")
        if len(shown) < len(by_load):
            lines.append(f"and {len(by_load) - len(shown)} more")
        return lines

    def _advice(self) -> str:
        split, workers, members = self._split(), len(self._lanes), len(self._by_member)
        if not self._busy.any():
            return "No env was called."
        in_envs = split["stepping"] + split["resetting"] + split["other"] + split["waiting"]
        if split["caller"] > max(in_envs, split["vecenv"]):
            if not self._can_roll_out:
                return "Your own code takes most of the time: faster envs would gain you little."
            if self._in_caller:
                return (
                    "Your own code takes most of the time: if that is the policy, `rollout` on a "
                    "`SharedMemoryVectorEnv` runs it on every core."
                )
            return (
                "Your own code takes most of the time: if that is the policy, `rollout` runs it "
                "on every worker's core."
            )
        if split["vecenv"] > in_envs:
            if not self._has_workers:
                return "The steps are so short that a call costs more: use more envs."
            return "The steps are too short for their messages: use `SyncVectorEnv`, or more envs."
        if split["other"] > split["stepping"] + split["resetting"]:
            return "The policy or your calls take most of the workers' time: make those cheaper."
        if split["resetting"] > split["stepping"]:
            return "Resets take longer than steps: make `reset` cheaper, or the episodes longer."
        has_one_core = 0.6 * in_envs < self._cpu_seconds < 1.3 * in_envs
        if self._in_caller and has_gil() and has_one_core and min(workers, usable_cores()) > 1:
            return "The threads take turns at Python's lock: use `SharedMemoryVectorEnv`."
        if split["waiting"] > 0.6 * split["stepping"] and not self._is_first_ready:
            if self._cpu_seconds > 0.4 * in_envs * usable_cores() and workers > usable_cores():
                return f"The workers queue for {usable_cores()} cores: use that many workers."
            return "Workers wait for the slowest: `AsyncPool` goes on with the envs that are ready."
        if self._cpu_seconds < 0.4 * self._busy.sum() and workers < members:
            return "The envs mostly wait: use more workers, as `ThreadVectorEnv` has one for each."
        if workers < min(members, usable_cores()):
            how = "a larger `num_workers`" if self._has_workers else "`SharedMemoryVectorEnv`"
            return f"Some cores are idle: use more workers, with {how}."
        return "The workers are busy with the envs: only a cheaper `step` or more cores would help."

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the last steps to an image file, with a lane for the caller and for each worker."""
        import_extra("matplotlib", "plot")
        from vecenv._measure.timeline import draw

        changes = {worker: np.concatenate(parts) for worker, parts in self._changes.items()}
        starts = [each[1:][each[:-1, 1] == IDLE, 0][-_CALLS_DRAWN:] for each in changes.values()]
        since = max(
            (each[0] for each in starts if len(each) == _CALLS_DRAWN), default=self._started
        )
        until = max(
            [since, *self.moments[-1:], *(each[-1, 0] for each in changes.values() if len(each))]
        )
        draw(path, self._owner, np.reshape(self.moments, (-1, 2)), changes, since, until)


_PARTS = {
    "caller": "your own code",
    "stepping": "envs stepping",
    "resetting": "envs resetting",
    "other": "policies and calls in workers",
    "waiting": "waiting for the slowest worker",
    "vecenv": "vecenv itself",
}
