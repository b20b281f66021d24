import enum
import pathlib

import gymnasium

import vecenv
from tests.toy_envs import Counter


class Phase(enum.Enum):
    UP, DOWN = 1, 2


class Swings(Counter):
    def reset(self, **arguments):
        self.phase = Phase.UP
        return super().reset(**arguments)

    def step(self, action):
        self.phase = Phase.DOWN if self.phase is Phase.UP else Phase.UP
        return self.state, self.phase.value + 10 * super().step(action)[0][2], False, False, {}


def build(scale=1):
    return gymnasium.wrappers.TransformReward(Swings(), lambda reward: reward * scale)


def main(path, context):
    """Saves two steps into the file, or if that exists goes on from it."""
    path = pathlib.Path(path)
    is_sync = context == "sync"
    envs = vecenv.SyncVectorEnv([build] * 2) if is_sync else vecenv.AsyncVectorEnv([build] * 2)
    if path.exists():
        vecenv.load_state(envs, path.read_bytes())
    else:
        envs.reset(seed=0)
        envs.step([0, 0])
        envs.step([0, 0])
        path.write_bytes(vecenv.save_state(envs))
    print(*(envs.step([0, 0])[1].tolist() for _ in range(2)))
