"""PPO with a GRU learns CartPole with its velocities hidden. Needs vecenv[torch].

The workers run the policy, through `rollout`, which carries its memory from call to call. The
same network is then trained with its memory cleared in every step, and does much worse.
"""

import argparse

import gymnasium
import numpy as np
import torch
from torch import nn

import vecenv

NUM_ENVS, HORIZON, EPOCHS, MINIBATCHES, WIDTH = 64, 32, 4, 2, 64
DISCOUNT, TRACE_DECAY, CLIP, LEARNING_RATE, REWARD_SCALE = 0.98, 0.9, 0.2, 3e-3, 0.05


def make_env():
    """The agent sees where the cart and the pole are, but not how they move."""
    env, scale = gymnasium.make("CartPole-v1", max_episode_steps=200), np.float32([1, 20])
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2] * scale, space)


class Agent(nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.remembers, self.cell = remembers, nn.GRUCell(2, WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))

    def forward(self, observations, memory, starts):
        """For some steps of some envs, time first: log-probabilities, values and the new memory."""
        states = []
        for rows, is_start in zip(observations, starts, strict=True):
            is_kept = ~is_start[:, None] & self.remembers
            states.append(memory := self.cell(rows, memory * is_kept))
        outputs = self.head(torch.stack(states))
        return outputs[..., :2].log_softmax(-1), outputs[..., 2], memory

    @torch.no_grad()
    def act(self, observations, memory, starts):
        """The policy, in the form that `rollout` and `collect` call."""
        one_step = torch.from_numpy(observations)[None], memory, torch.from_numpy(starts)[None]
        log_chances, _, memory = self(*one_step)
        return torch.multinomial(log_chances[0].exp(), 1)[:, 0], memory


@torch.no_grad()
def prepare(agent, steps, first_memory):
    """The tensors that `improve` needs, time first."""
    observations, starts, actions = map(
        torch.from_numpy, (steps.observations, steps.starts, steps.actions)
    )
    log_chances, values, _ = agent(observations, first_memory, starts)
    # With next-step autoreset, `observations[t + 1]` after an ending is that episode's last. So a
    # truncated episode bootstraps from it, with the memory that it had. The following step only
    # resets the env, and is not `real`.
    real, goes_on = ~starts[1:], torch.from_numpy(~steps.terminated)
    rewards = REWARD_SCALE * torch.from_numpy(steps.rewards).float()
    errors = rewards + DISCOUNT * values[1:] * goes_on - values[:-1]
    advantages = torch.zeros(HORIZON + 1, NUM_ENVS)
    for t in reversed(range(HORIZON)):
        advantages[t] = real[t] * (errors[t] + DISCOUNT * TRACE_DECAY * advantages[t + 1])
    before = log_chances[:-1].gather(2, actions[..., None])[..., 0]
    returns = (advantages + values)[:-1]
    advantages = (advantages[:-1] - advantages[:-1][real].mean()) / advantages[:-1][real].std()
    return observations[:-1], starts[:-1], actions, before, advantages, returns, real


def improve(agent, optimizer, first_memory, batch):
    for _ in range(EPOCHS):
        for envs in torch.randperm(NUM_ENVS).chunk(MINIBATCHES):
            observations, starts, actions, before, advantages, returns, real = (
                part[:, envs] for part in batch
            )
            log_chances, values, _ = agent(observations, first_memory[envs], starts)
            ratio = (log_chances.gather(2, actions[..., None])[..., 0] - before).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            ((values - returns).square() - gain)[real].mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train_and_score(remembers, total_steps, seed):
    torch.manual_seed(seed)
    agent, updates = Agent(remembers), total_steps // (NUM_ENVS * HORIZON)
    optimizer = torch.optim.Adam(agent.parameters())
    with vecenv.SharedMemoryVectorEnv([make_env] * NUM_ENVS) as envs:
        envs.reset(seed=seed)
        memory = torch.zeros(NUM_ENVS, WIDTH)
        for update in range(updates):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
            steps = vecenv.rollout(envs, agent.act, HORIZON, memory=memory, seed=update)
            improve(agent, optimizer, memory, prepare(agent, steps, memory))
            memory = steps.memory
        episodes = vecenv.collect(envs, agent.act, episode_seeds=range(NUM_ENVS), memory=memory)
    return np.mean([episode.rewards.sum() for episode in episodes])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # The network is tiny, and the envs want the cores.
    for name, remembers in (("with", True), ("without", False)):
        score = train_and_score(remembers, arguments.steps, arguments.seed)
        print(f"mean return {name} memory: {score:.1f}", flush=True)
