"""Envs as people wrap them: against Gymnasium's sync class, and the caller's cost per worker."""

import gymnasium
import torch
from gymnasium.wrappers import RecordEpisodeStatistics, TransformAction

import vecenv
from benchmarks import many_cores
from benchmarks.harness import Race, show
from benchmarks.workloads import DictActions, RichInfos, factories
from vecenv._measure.timing import FreeLoops, Stepper, calls_per_second

SAME_STEP = {"autoreset_mode": vecenv.AutoresetMode.SAME_STEP}


def wrapped(wrapper, env_id, count, *arguments):
    return [lambda: wrapper(gymnasium.make(env_id), *arguments)] * count


class TensorStepper(Stepper):
    def __init__(self, envs):
        super().__init__(envs)
        self._actions = [torch.from_numpy(actions) for actions in self._actions]


RECORDED = wrapped(RecordEpisodeStatistics, "CartPole-v1", 64)
WORKLOADS = {
    "CartPole x64, episode statistics": (RECORDED, {}, Stepper),
    "the same, same-step autoreset": (RECORDED, SAME_STEP, Stepper),
    "HalfCheetah x16": (factories("HalfCheetah-v5", 16), {}, Stepper),
    "HalfCheetah x16, rich infos": (wrapped(RichInfos, "HalfCheetah-v5", 16), {}, Stepper),
    "HalfCheetah x16, Dict actions": (wrapped(DictActions, "HalfCheetah-v5", 16), {}, Stepper),
    "CartPole x64, tensor actions": (
        wrapped(TransformAction, "CartPole-v1", 64, int, None),
        {},
        TensorStepper,
    ),
    "MiniGrid x16": (factories("minigrid:MiniGrid-Empty-8x8-v0", 16), {}, Stepper),
    "Taxi x64": (factories(max(i for i in gymnasium.registry if "Taxi" in i), 64), {}, Stepper),
    "Dict x64": (factories("DictObservations-v0", 64), {}, Stepper),
}


def against_gymnasium(env_fns, options, stepper):
    race = Race(
        {
            "ours": lambda: stepper(vecenv.SharedMemoryVectorEnv(env_fns, 2, **options)),
            "theirs": lambda: stepper(gymnasium.vector.SyncVectorEnv(env_fns, **options)),
            "limit": lambda: FreeLoops(env_fns[0], 2),
        },
        31,
        0.06,
    )
    return f"{race.ratio('ours', 'theirs'):.2f}", f"{race.ratio('ours', 'limit'):.0%}"


class Holder(Stepper):
    """Holds each batch until it has the next, as a training loop does."""

    def _step(self, actions):
        self._last = self.envs.step(actions)

    def steps_per_second(self, seconds):
        return calls_per_second(self._step, self._actions, seconds) * self.envs.num_envs


def restarts(stepper):
    env_fns = factories("FreeImages-v0", 8)
    builders = {
        how: lambda how=how: stepper(vecenv.SharedMemoryVectorEnv(env_fns, 2, on_failure=how))
        for how in ("restart", "raise")
    }
    return f"{Race(builders).ratio('restart', 'raise'):.2f}", ""


if __name__ == "__main__":
    rows = [(title, *against_gymnasium(*workload)) for title, workload in WORKLOADS.items()]
    rows.append(("Images x8, with restarts against without", *restarts(Stepper)))
    rows.append(("the same, holding the last batch", *restarts(Holder)))
    header = ("two workers", "against Gymnasium's sync class", "share of the limit")
    show("SharedMemoryVectorEnv", header, rows)
    many_cores.main()
