"""SB3's PPO trains one policy for every agent of a game. Needs vecenv[sb3,pettingzoo] and mpe2."""

import argparse

import numpy as np
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO

import vecenv
from vecenv.compat import supersuit


def mean_return(model):
    def policy(observations):
        return model.predict(observations, deterministic=True)[0]

    with vecenv.MarkovVectorEnv(simple_spread_v4.parallel_env()) as game:
        episodes = vecenv.collect(game, policy, n_episode=60, seed=0)
    return np.mean([episode.rewards.sum() for episode in episodes])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)  # The network is tiny, and the games want the cores.

    game = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    envs = supersuit.concat_vec_envs_v1(game, 8, num_cpus=2, base_class="stable_baselines3")
    model = PPO("MlpPolicy", envs, n_steps=100, batch_size=600, gamma=0.9, seed=0, device="cpu")
    print(f"mean return before: {mean_return(model):.1f}")
    print(f"training for {steps:,} steps; the default takes a few minutes", flush=True)
    model.learn(steps)
    envs.close()
    print(f"mean return after: {mean_return(model):.1f}")
