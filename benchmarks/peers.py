"""vecenv beside Gymnasium, SB3, Tianshou, TorchRL and EnvPool. Redraws docs/peers.png."""

import multiprocessing
import pathlib

import envpool
import gymnasium
import tianshou.env
import torch
import torchrl.envs
from matplotlib.figure import Figure
from stable_baselines3.common.vec_env import SubprocVecEnv

import vecenv
from benchmarks.bare import BareLockStep
from benchmarks.harness import Dialect, Race, sb3_dialect, show, tianshou_dialect
from benchmarks.workloads import WORKLOADS, factories
from vecenv._measure.timing import FreeLoops, Stepper, calls_per_second

multiprocessing.set_start_method("fork", force=True)  # Importing TorchRL changes it to spawn.

SHARED, ASYNC, SYNC = "SharedMemoryVectorEnv", "AsyncVectorEnv", "SyncVectorEnv"
BARE = "bare lock-step"
RAW_FRAMES = {
    "img_height": 210,
    "img_width": 160,
    "gray_scale": False,
    "stack_num": 1,
    "repeat_action_probability": 0.25,
}
ENVPOOL = {
    "CartPole-v1": ("CartPole-v1", {}),
    "HalfCheetah-v5": ("HalfCheetah-v4", {}),
    "ale_py:ALE/Pong-v5": ("Pong-v5", RAW_FRAMES),
}
RATIOS = [
    (SHARED, "limit"),
    (BARE, "limit"),
    ("EnvPool", "limit"),
    (SHARED, "Gymnasium async"),
    (SHARED, "Gymnasium sync"),
    (SHARED, "EnvPool"),
    (ASYNC, "Gymnasium async"),
    (SYNC, "Gymnasium sync"),
    (SYNC, "one loop"),
]


def envpool_envs(env_id, count):
    name, options = ENVPOOL[env_id]
    return envpool.make_gymnasium(name, num_envs=count, num_threads=2, **options)


def envpool_dialect(env_id, count):
    envs = envpool_envs(env_id, count)
    return Dialect(envs, envs.action_space, count)


class TorchRl:
    """`step_and_maybe_reset` is the call that TorchRL's own collectors make."""

    def __init__(self, env_fns):
        def wrapped():
            return torchrl.envs.GymWrapper(env_fns[0](), categorical_action_encoding=True)

        self._envs = torchrl.envs.ParallelEnv(len(env_fns), wrapped, mp_start_method="fork")
        self._state, self.close = self._envs.reset(), self._envs.close
        self._actions = [self._envs.action_spec.rand() for _ in range(64)]

    def _step(self, actions):
        self._state = self._envs.step_and_maybe_reset(self._state.set("action", actions))[1]

    def steps_per_second(self, seconds):
        return calls_per_second(self._step, self._actions, seconds) * self._envs.num_workers


def race(env_id, count):
    env_fns = factories(env_id, count)
    builders = {
        "limit": lambda: FreeLoops(env_fns[0]),
        SHARED: lambda: Stepper(vecenv.SharedMemoryVectorEnv(env_fns)),
        "one loop": lambda: FreeLoops(env_fns[0], 1),
        SYNC: lambda: Stepper(vecenv.SyncVectorEnv(env_fns)),
        "Gymnasium sync": lambda: Stepper(gymnasium.vector.SyncVectorEnv(env_fns)),
        ASYNC: lambda: Stepper(vecenv.AsyncVectorEnv(env_fns)),
        "Gymnasium async": lambda: Stepper(gymnasium.vector.AsyncVectorEnv(env_fns)),
        "SB3 subprocess": lambda: sb3_dialect(SubprocVecEnv(env_fns, "fork")),
        "Tianshou subprocess": lambda: tianshou_dialect(tianshou.env.SubprocVectorEnv(env_fns)),
        "TorchRL ParallelEnv": lambda: TorchRl(env_fns),
    }
    if env_id in ENVPOOL:
        builders[BARE] = lambda: Stepper(BareLockStep(env_fns))
        builders["EnvPool"] = lambda: envpool_dialect(env_id, count)
    return Race(builders, rounds=21)


def natively_batched():
    def numpy_cartpole(count):
        return gymnasium.make_vec("CartPole-v1", count)

    halves = [lambda: numpy_cartpole(2048)] * 2
    result = Race(
        {
            "ConcatVectorEnv, 2 workers": lambda: Stepper(vecenv.ConcatVectorEnv(halves, 2)),
            "NumPy CartPole alone": lambda: Stepper(numpy_cartpole(4096)),
            "EnvPool": lambda: envpool_dialect("CartPole-v1", 4096),
        }
    )
    rows = [
        (name, f"{result.rate(name):,.0f}", f"{result.ratio(name, 'EnvPool'):.2f}")
        for name in result.rates
    ]
    show("CartPole x4,096", ("contender", "steps/s", "/ EnvPool"), rows)


def draw(races):
    figure = Figure(figsize=(11, 6), layout="constrained")
    names = [
        SHARED,
        ASYNC,
        SYNC,
        "Gymnasium async",
        "Gymnasium sync",
        "SB3 subprocess",
        "Tianshou subprocess",
        "TorchRL ParallelEnv",
        "EnvPool",
    ]
    for axes, (title, result) in zip(
        figure.subplots(2, 3, sharey=True).flat, races.items(), strict=True
    ):
        rates = [result.rate(name) / 1000 if name in result.rates else 0 for name in names]
        bars = axes.barh(names, rates, color=["C0"] * 3 + ["0.65"] * 6)
        axes.bar_label(
            bars, [f"{rate:.3g}" if rate else "not offered" for rate in rates], padding=2
        )
        axes.set(title=title, xlabel="thousand env steps per second", xlim=(0, max(rates) * 1.2))
    axes.invert_yaxis()
    figure.savefig(pathlib.Path(__file__).parents[1] / "docs" / "peers.png", dpi=90)


if __name__ == "__main__":
    torch.set_num_threads(1)  # Its idle threads would spin during the next contender's turn.
    races = {title: race(*workload) for title, workload in WORKLOADS.items()}
    rates = [
        (name, *(f"{r.rate(name):,.0f}" if name in r.rates else "n/a" for r in races.values()))
        for name in races["CartPole x64"].rates
    ]
    show("Env steps per second", ("contender", *races), rates)
    ratios = [
        (
            f"{ours} / {theirs}",
            *(
                f"{r.ratio(ours, theirs):.2f}" if {ours, theirs} <= r.rates.keys() else "n/a"
                for r in races.values()
            ),
        )
        for ours, theirs in RATIOS
    ]
    show("Ratios", ("ratio", *races), ratios)
    natively_batched()
    draw(races)
