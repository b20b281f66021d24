"""Any mix of steps, subsets, resets, rollouts, loads, delays, faults and interrupts.

It is checked against a model of what each row must hold.
The workers are scripted, so uneven delays take no real time.
"""

import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import vecenv
from tests.engine.scripted import DIE, HANG, ScriptedBackend
from tests.support import MODES
from vecenv import AutoresetMode
from vecenv._engine import Dialect, Game
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._pools import WorkerConfig

pytestmark = pytest.mark.everywhere

_OBSERVATIONS, _ACTIONS = spaces.Box(0, 99, (3,), int), spaces.Discrete(4)
RAISE = 3
"""The action that makes an env raise. Action 0 gets an info, and 1 none."""
INTERRUPT = "interrupt"


def _outcome(row, turn, action):
    return np.array([row, turn, action]), {"row": row} if action != 1 else {}


class Single(gymnasium.Env):
    observation_space, action_space = _OBSERVATIONS, _ACTIONS

    def __init__(self, rows, length):
        self.rows, self.length = rows, length

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return _outcome(self.rows[0], 0, 0)

    def step(self, action):
        self.turn += 1
        if action == RAISE:
            raise KeyError("scripted")
        observation, info = _outcome(self.rows[0], self.turn, int(action))
        return observation, float(action), self.turn >= self.length, False, info


class Party:
    """A game of `Single` envs, which all end together."""

    def __init__(self, rows, length):
        self.players = {row: Single([row], length) for row in rows}
        self.possible_agents, self.unwrapped = list(rows), self

    def observation_space(self, agent):
        return _OBSERVATIONS

    def action_space(self, agent):
        return _ACTIONS

    def _by_field(self, results):
        return tuple(dict(zip(self.players, field, strict=True)) for field in zip(*results))  # noqa: B905

    def reset(self, seed=None, options=None):
        self.agents = list(self.players)
        return self._by_field([player.reset() for player in self.players.values()])

    def step(self, actions):
        results = self._by_field([self.players[agent].step(actions[agent]) for agent in actions])
        self.agents = [agent for agent in actions if not results[2][agent]]
        return results


class Scripted(PoolVectorEnv):
    def __init__(self, env_fns, backend, num_workers, mode, is_game, options):
        self.autoreset_mode = mode
        self._pool = WorkerConfig(backend, num_workers, options).open(
            self,
            env_fns,
            lambda members: self._plan(members, _OBSERVATIONS, _ACTIONS),
            dialect=Dialect(Game) if is_game else Dialect(),
        )


class Member:
    """The model of one env or game. `expected` holds what each of its rows last reported."""

    def __init__(self, rows, length, worker, mode):
        self.rows, self.length, self.worker, self.mode = rows, length, worker, mode
        self.reset()

    def reset(self):
        self.turn, self.has_ended, self.needs_reset, self.starts = 0, False, False, True
        self.expected = {row: [*_outcome(row, 0, 0), 0, False, False, None] for row in self.rows}

    def step(self, actions, is_lost):
        if is_lost:
            last = {row: self.expected[row][0] for row in self.rows}
            self.expected = {row: [last[row], {}, 0, False, True, None] for row in self.rows}
        elif self.has_ended:
            return self.reset()
        else:
            self.turn += 1
            ends = self.turn >= self.length
            self.expected = {
                row: [*_outcome(row, self.turn, actions[row]), actions[row], ends, False, None]
                for row in self.rows
            }
        self.has_ended, self.starts = is_lost or ends, False
        if self.has_ended and self.mode is AutoresetMode.SAME_STEP:
            final = self.expected
            self.reset()
            for row in self.rows:
                self.expected[row][2:] = *final[row][2:5], final[row][:2]


def _info_at(infos, place):
    return {"row": infos["row"][place]} if "row" in infos and infos["_row"][place] else {}


_SOME = st.none() | st.lists(st.integers(0, 9), max_size=4, unique=True)
_FAULTS = st.sampled_from([None] * 7 + [RAISE, DIE, HANG, INTERRUPT])


def _action(row, turn, fatal):
    return RAISE if (row, turn) == fatal else (row + turn) % 2


def _policy(fatal, observations, infos):
    actions = [_action(row, turn, fatal) for row, turn, _ in observations.tolist()]
    return actions, {"has_info": infos.get("_row", np.zeros(len(actions), bool))}


class Rows(RuleBasedStateMachine):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    @initialize(
        lengths=st.lists(st.integers(1, 6), min_size=3, max_size=6, unique=True),
        num_workers=st.integers(3, 4),
        num_agents=st.integers(1, 2),
        restarts=st.booleans(),
    )
    def build(self, lengths, num_workers, num_agents, restarts):
        self.backend, self.restarts, mode = ScriptedBackend(), restarts, self.mode
        self.num_workers = min(num_workers, len(lengths))
        shares = np.array_split(range(len(lengths)), self.num_workers)
        self.members = [
            Member(range(at * num_agents, (at + 1) * num_agents), lengths[at], worker, mode)
            for worker, share in enumerate(shares)
            for at in share.tolist()
        ]
        kind = Party if num_agents > 1 else Single
        env_fns = [functools.partial(kind, each.rows, each.length) for each in self.members]
        options = {"on_failure": "restart", "step_timeout": 5, "max_restarts": None}
        self.envs = Scripted(
            env_fns,
            self.backend,
            self.num_workers,
            mode,
            kind is Party,
            options if restarts else {},
        )
        self.envs.reset()
        self.saved = vecenv.save_state(self.envs), copy.deepcopy(self.members)

    def _choose(self, some):
        """The members, their rows, and the vector env or its view of them."""
        chosen = [self.members[at] for at in some or () if at < len(self.members)]
        rows = [row for member in chosen or self.members for row in member.rows]
        return chosen or self.members, rows, self.envs.select(rows) if chosen else self.envs

    @rule(some=_SOME)
    def reset(self, some):
        chosen, _, envs = self._choose(some)
        observations, infos = envs.reset()
        for member in chosen:
            member.reset()
        for place, expected in enumerate(e for member in chosen for e in member.expected.values()):
            assert (observations[place].tolist(), _info_at(infos, place)) == (
                expected[0].tolist(),
                expected[1],
            )

    @rule()
    def reset_those_that_have_ended(self):
        self.reset([at for at, member in enumerate(self.members) if member.has_ended])

    @rule(
        some=_SOME,
        actions=st.lists(st.integers(0, 1), min_size=12, max_size=12),
        delays=st.permutations([0, 0.01, 0.02, 0.2]),
        form=st.sampled_from([np.array, np.array, np.int32, list]),
        later_steps=st.integers(0, 4),
        fault=_FAULTS,
        victim=st.integers(0, 5),
    )
    def step(self, later_steps, fault, **how):
        for each in [fault, *[None] * later_steps]:
            self._step(fault=each, **how)

    def _step(self, some, actions, delays, form, fault, victim):
        chosen, rows, envs = self._choose(some)
        victim, actions = chosen[victim % len(chosen)], list(actions)
        workers_delays = enumerate(delays[-self.num_workers :])
        self.backend.script = {(worker, "Step"): [delay] for worker, delay in workers_delays}
        lost = []
        if fault == RAISE and not victim.has_ended:
            actions[victim.rows[-1]], lost = RAISE, [victim]
        elif fault in (DIE, HANG) and self.restarts and envs is self.envs:
            self.backend.script[victim.worker, "Step"] = [fault]
            lost = [member for member in chosen if member.worker == victim.worker]
        step = functools.partial(envs.step, form([actions[row] for row in rows]))

        is_disabled = self.mode is AutoresetMode.DISABLED
        if any(member.needs_reset or (member.has_ended and is_disabled) for member in chosen):
            with pytest.raises(ResetNeeded):
                step()
        elif fault == INTERRUPT:
            self._interrupt(step, "Step", victim.worker)
        elif lost and not self.restarts:
            with pytest.raises(KeyError, match="scripted"):
                step()
            for member in chosen:
                member.needs_reset = True
        else:
            for member in chosen:
                member.step(actions, member in lost)
            self._check(step(), [each for member in chosen for each in member.expected.values()])

    def _interrupt(self, call, request, slow_worker):
        """Ctrl-C, when some workers have replied and one has not."""
        self.backend.script[slow_worker, request] = [2]
        self.backend.interrupt_at = self.backend.now + 1
        with pytest.raises(KeyboardInterrupt):
            call()
        for member in self.members:
            member.needs_reset = True

    @rule(
        num_steps=st.integers(1, 7),
        delays=st.permutations([0, 0.01, 0.02, 0.2]),
        fault=_FAULTS,
        victim=st.integers(0, 5),
        turn=st.integers(0, 2),
    )
    def rollout(self, num_steps, delays, fault, victim, turn):
        members, victim = self.members, self.members[victim % len(self.members)]
        fatal = (victim.rows[-1], turn) if fault == RAISE else None
        policy = functools.partial(_policy, fatal)
        run = functools.partial(
            vecenv.rollout, self.envs, policy, num_steps, inputs=["infos"], extras=True
        )
        self.backend.script = {(worker, "Proceed"): [delay] for worker, delay in enumerate(delays)}
        if self.mode is AutoresetMode.DISABLED or any(member.needs_reset for member in members):
            with pytest.raises(ValueError if self.mode is AutoresetMode.DISABLED else ResetNeeded):
                run()
            return
        if fault == INTERRUPT:
            return self._interrupt(run, "Proceed", victim.worker)
        dead_worker = victim.worker if fault in (DIE, HANG) and self.restarts else None
        self.backend.script[dead_worker, "Proceed"] = [fault]
        moments = [self._moment()]
        for step in range(num_steps):
            actions = [_action(*each[0][:2], fatal) for each in moments[-1][0]]
            for member in members:
                raises = actions[member.rows[-1]] == RAISE and not member.has_ended
                if raises and not self.restarts:
                    with pytest.raises(KeyError, match="scripted"):
                        run()
                    for each in members:
                        each.needs_reset = True
                    return
                member.step(actions, raises or (step == 0 and member.worker == dead_worker))
            moments.append(self._moment())
        self._check_rollout(run(), moments)

    def _moment(self):
        """What each row holds, and whether it starts an episode."""
        rows = [
            (each, member.starts) for member in self.members for each in member.expected.values()
        ]
        return tuple(map(list, zip(*rows, strict=True)))

    def _check_rollout(self, steps, moments):
        assert steps.starts.tolist() == [starts for _, starts in moments]
        assert steps.observations[0].tolist() == [each[0].tolist() for each in moments[0][0]]
        for step, (expected, _) in enumerate(moments[1:]):
            outcomes = steps.rewards[step], steps.terminated[step], steps.truncated[step]
            self._check((steps.observations[step + 1], *outcomes, steps.infos[step]), expected)
            for row, (_, info, *_) in enumerate(moments[step][0]):
                # A worker that has died has taken its infos with it.
                assert steps.extras["has_info"][step, row] == bool(info) or expected[row][4]

    @rule()
    def save(self):
        if any(member.needs_reset for member in self.members):
            with pytest.raises(ResetNeeded):
                vecenv.save_state(self.envs)
        else:
            self.saved = vecenv.save_state(self.envs), copy.deepcopy(self.members)

    @rule()
    def load(self):
        vecenv.load_state(self.envs, self.saved[0])
        self.members = copy.deepcopy(self.saved[1])

    def _check(self, result, expected):
        observations, rewards, terminated, truncated, infos = result
        for place, (observation, info, *outcome, final) in enumerate(expected):
            assert observations[place].tolist() == observation.tolist()
            assert [rewards[place], terminated[place], truncated[place]] == outcome
            assert _info_at(infos, place) == info
            assert ("restarted" in infos and infos["restarted"][place]) == truncated[place]
            assert ("final_obs" in infos and infos["_final_obs"][place]) == bool(final)
            if final:
                assert infos["final_obs"][place].tolist() == final[0].tolist()
                assert _info_at(infos["final_info"], place) == final[1]


@pytest.mark.parametrize("mode", MODES)
def test_every_row_is_the_models(mode):
    amount = settings(max_examples=4 * settings().max_examples, stateful_step_count=10)
    run_state_machine_as_test(lambda: Rows(mode), settings=amount)
