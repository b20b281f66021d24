"""PPO learns CartPole-v1 through SharedMemoryVectorEnv and TorchWrapper. Needs vecenv[torch]."""

import argparse

import gymnasium
import torch
from torch import nn

import vecenv
from vecenv.wrappers import TorchWrapper

NUM_ENVS, HORIZON, EPOCHS, MINIBATCHES = 64, 64, 4, 8
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.9, 0.2


def make_envs(vector_class=vecenv.SharedMemoryVectorEnv):
    env_fns = [lambda: gymnasium.make("CartPole-v1")] * NUM_ENVS
    return TorchWrapper(vector_class(env_fns))


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def roll_out(envs, actor, critic, observation, ended):
    """A batch of transitions, and the observation and flags to go on from."""
    steps = []
    for _ in range(HORIZON):
        action = torch.multinomial(actor(observation).softmax(-1), 1).squeeze(-1)
        following, reward, terminated, truncated, _ = envs.step(action)
        steps.append((observation, action, reward, terminated, ~ended))
        observation, ended = following, terminated | truncated
    # The step after an ending only resets the env, so it is not `real`.
    observations, actions, rewards, terminated, real = map(torch.stack, zip(*steps, strict=True))

    values = critic(torch.cat([observations, observation[None]])).squeeze(-1)
    errors = rewards + DISCOUNT * values[1:] * ~terminated - values[:-1]
    advantages = torch.zeros(HORIZON + 1, NUM_ENVS)
    for t in reversed(range(HORIZON)):
        advantages[t] = real[t] * (errors[t] + DISCOUNT * TRACE_DECAY * advantages[t + 1])
    batch = (observations, actions, advantages[:-1], (advantages + values)[:-1])
    return [part[real] for part in batch], observation, ended


def log_probability(actor, observations, actions):
    return actor(observations).log_softmax(-1).gather(1, actions[:, None]).squeeze(-1)


def train(envs, total_steps, seed=0):
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # The network is tiny, and the envs want the cores.
    actor, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    observation, ended = envs.reset(seed=seed)[0], torch.zeros(NUM_ENVS, dtype=torch.bool)
    for _ in range(total_steps // (NUM_ENVS * HORIZON)):
        batch, observation, ended = roll_out(envs, actor, critic, observation, ended)
        observations, actions, advantages, returns = batch
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        before = log_probability(actor, observations, actions).detach()
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
                ratio = (
                    log_probability(actor, observations[rows], actions[rows]) - before[rows]
                ).exp()
                gain = torch.min(
                    ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows]
                )
                value_error = critic(observations[rows]).squeeze(-1) - returns[rows]
                optimizer.zero_grad()
                (0.5 * value_error.square().mean() - gain.mean()).backward()
                optimizer.step()
    return actor


def mean_return(envs, actor):
    episodes = vecenv.collect(
        envs, lambda rows: actor(rows).argmax(-1), n_episode=NUM_ENVS, seed=1000
    )
    return sum(episode.rewards.sum() for episode in episodes) / len(episodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150_000)
    steps = parser.parse_args().steps
    with make_envs() as envs:
        print(f"mean return: {mean_return(envs, train(envs, steps)):.1f}")
