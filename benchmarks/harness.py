"""Racing contenders in interleaved rounds, and printing the medians."""

import contextlib
import statistics

import numpy as np

import vecenv
from vecenv._measure.timing import calls_per_second, interleave, sample_actions
from vecenv.utils import batch_space


class Race:
    """Rounds are many and short, because the speed of a shared core changes within a second."""

    def __init__(self, builders, rounds=41, seconds=0.08):
        with contextlib.ExitStack() as stack:
            contenders = {
                name: stack.enter_context(contextlib.closing(build()))
                for name, build in builders.items()
            }
            self.rates = interleave(contenders, rounds, seconds)

    def rate(self, name):
        return statistics.median(self.rates[name])

    def ratio(self, name, baseline):
        pairs = zip(self.rates[name], self.rates[baseline], strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)


class Dialect:
    """Times a vector env that is not Gymnasium-style, given how to step it."""

    def __init__(self, envs, single_action_space, num_envs, step=None):
        self._actions = sample_actions(batch_space(single_action_space, num_envs))
        self._step, self._num_envs, self.close = step or envs.step, num_envs, envs.close
        envs.reset()

    def steps_per_second(self, seconds):
        return calls_per_second(self._step, self._actions, seconds) * self._num_envs


class PolicyLoop:
    """Times a policy and `step` in turn."""

    def __init__(self, envs, policy):
        self.envs, self._policy, self.close = envs, policy, envs.close
        self._observations, _ = envs.reset()

    def _step(self, _):
        self._observations = self.envs.step(self._policy(self._observations))[0]

    def steps_per_second(self, seconds):
        return calls_per_second(self._step, [None], seconds) * len(self._observations)


class Rolling(PolicyLoop):
    STEPS = 128

    def _step(self, _):
        vecenv.rollout(self.envs, self._policy, self.STEPS)

    def steps_per_second(self, seconds):
        return super().steps_per_second(seconds) * self.STEPS


def sb3_dialect(envs):
    return Dialect(envs, envs.action_space, envs.num_envs)


def tianshou_dialect(envs):
    def step(actions):
        _, _, terminated, truncated, _ = envs.step(actions)
        if (done := terminated | truncated).any():
            envs.reset(np.flatnonzero(done))

    return Dialect(envs, envs.action_space[0], len(envs), step)


def show(title, header, rows):
    """Print an RST table."""
    table = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    rule = "  ".join("=" * width for width in widths)
    print(f"\n{title}\n", rule, lines[0], rule, *lines[1:], rule, sep="\n", flush=True)
