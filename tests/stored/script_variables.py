import argparse
import pathlib

import vecenv
from tests.toy_envs import Counter

args, visits, total = argparse.Namespace(scale=2), [0], 0


class Counts(Counter):
    level = 0

    def __init__(self):
        super().__init__(length=99)
        self.args, self.visits = args, visits

    def step(self, action):
        global total
        total += 100
        Counts.level += 10
        visits[0] += 1
        return self.state, self.args.scale * self.visits[0] + self.level + total, False, False, {}


def main(path, context):
    """Saves two steps into the file, or if that exists goes on from it."""
    path = pathlib.Path(path)
    with vecenv.AsyncVectorEnv([Counts] * 2, num_workers=1, context=context) as envs:
        if path.exists():
            vecenv.load_state(envs, path.read_bytes())
        else:
            envs.reset(seed=0)
            envs.step([0, 0])
            envs.step([0, 0])
            path.write_bytes(vecenv.save_state(envs))
        print(envs.step([0, 0])[1].tolist())
