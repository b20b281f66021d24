"""PPO in the style of CleanRL: a plain loop over a Gymnasium vector env."""

import torch
from gymnasium import spaces
from torch import nn

DISCOUNT, TRACE_DECAY, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 2.5e-4


def perceptron(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def atari_torso():
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
        *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
    )


class Agent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.is_discrete = isinstance(action_space, spaces.Discrete)
        outputs = int(action_space.n) if self.is_discrete else action_space.shape[0]
        self.log_spread = nn.Parameter(torch.zeros(outputs))
        if len(observation_space.shape) == 3:
            self.torso = atari_torso()
            self.actor, self.critic = nn.Linear(512, outputs), nn.Linear(512, 1)
        else:
            (inputs,), self.torso = observation_space.shape, None
            self.actor, self.critic = perceptron(inputs, outputs), perceptron(inputs, 1)

    def forward(self, observations):
        """The distribution of the actions, and the values."""
        features = observations if self.torso is None else self.torso(observations / 255)
        if self.is_discrete:
            choices = torch.distributions.Categorical(logits=self.actor(features))
        else:
            normal = torch.distributions.Normal(self.actor(features), self.log_spread.exp())
            choices = torch.distributions.Independent(normal, 1)
        return choices, self.critic(features).squeeze(-1)


class Learner:
    def __init__(self, envs, horizon, batch_size, epochs):
        torch.manual_seed(0)
        self._envs, self._horizon = envs, horizon
        self._batch_size, self._epochs = batch_size, epochs
        self._agent = Agent(envs.single_observation_space, envs.single_action_space)
        self._optimizer = torch.optim.Adam(self._agent.parameters(), LEARNING_RATE)
        self._observations = torch.as_tensor(envs.reset(seed=0)[0], dtype=torch.float32)

    def iterate(self):
        self._improve(*self._gather())

    @torch.no_grad()
    def _gather(self):
        """Observations, actions, log probabilities, advantages and returns, a row for each step."""
        steps = []
        for _ in range(self._horizon):
            choices, values = self._agent(self._observations)
            actions = choices.sample()
            observations, rewards, terminated, truncated, _ = self._envs.step(actions.numpy())
            rewards = torch.as_tensor(rewards, dtype=torch.float32)
            goes_on = torch.as_tensor(~(terminated | truncated))
            log_probs = choices.log_prob(actions)
            steps.append((self._observations, actions, log_probs, values, rewards, goes_on))
            self._observations = torch.as_tensor(observations, dtype=torch.float32)
        *choices, values, rewards, goes_on = map(torch.stack, zip(*steps, strict=True))

        advantages = torch.zeros_like(values)
        next_values, next_advantages = self._agent(self._observations)[1], 0
        for t in reversed(range(self._horizon)):
            future = next_values + TRACE_DECAY * next_advantages
            advantages[t] = rewards[t] + DISCOUNT * goes_on[t] * future - values[t]
            next_values, next_advantages = values[t], advantages[t]
        return [part.flatten(0, 1) for part in (*choices, advantages, advantages + values)]

    def _improve(self, observations, actions, log_probs, advantages, returns):
        for _ in range(self._epochs):
            for rows in torch.randperm(len(actions)).split(self._batch_size):
                choices, values = self._agent(observations[rows])
                ratio = (choices.log_prob(actions[rows]) - log_probs[rows]).exp()
                scaled = advantages[rows]
                scaled = (scaled - scaled.mean()) / (scaled.std() + 1e-8)
                gain = torch.min(ratio * scaled, ratio.clamp(1 - CLIP, 1 + CLIP) * scaled).mean()
                value_loss = (values - returns[rows]).square().mean()
                self._optimizer.zero_grad()
                (0.25 * value_loss - gain - 0.01 * choices.entropy().mean()).backward()
                nn.utils.clip_grad_norm_(self._agent.parameters(), 0.5)
                self._optimizer.step()
