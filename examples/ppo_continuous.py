"""PPO learns InvertedPendulum-v5 through `rollout`. Needs vecenv[torch] and gymnasium[mujoco].

Gymnasium's vector wrappers normalise the observations and rewards, and log the episodes. With
--checkpoint it can be killed at any moment: run again, it ends with the weights of an unbroken run.
"""

import argparse
import hashlib
import pathlib
import statistics

import gymnasium
import torch
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from torch import nn

import vecenv
from vecenv.wrappers import TorchWrapper

NUM_ENVS, NUM_WORKERS, HORIZON, EPOCHS, MINIBATCHES = 16, 2, 128, 8, 4
DISCOUNT, TRACE_DECAY, CLIP, LEARNING_RATE = 0.98, 0.95, 0.2, 1.5e-3


def make_env():
    return gymnasium.wrappers.ClipAction(gymnasium.make("InvertedPendulum-v5"))


def make_envs():
    # Each worker samples from a stream of its own, so a run repeats only with as many workers.
    envs = vecenv.SharedMemoryVectorEnv([make_env] * NUM_ENVS, num_workers=NUM_WORKERS)
    envs = RecordEpisodeStatistics(envs)  # Innermost, so that it logs the env's own rewards.
    envs = NormalizeReward(NormalizeObservation(envs), gamma=DISCOUNT)
    return TorchWrapper(envs)


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Actor(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.mean = network(inputs, outputs)
        nn.init.zeros_(self.mean[-1].weight)  # So that at first it leans to neither side.
        nn.init.zeros_(self.mean[-1].bias)
        self.log_spread = nn.Parameter(torch.full((outputs,), -1.0))

    def forward(self, observations):
        return torch.distributions.Normal(self.mean(observations), self.log_spread.exp())

    @torch.no_grad()
    def act(self, observations):
        """The policy that the workers run. Its observations are normalised already."""
        choices = self(observations)
        actions = choices.sample()
        return actions, {"log_prob": choices.log_prob(actions).sum(-1)}


@torch.no_grad()
def with_advantages(critic, steps):
    real = ~steps.starts[1:]  # The step after an ending only resets the env.
    values = critic(steps.observations).squeeze(-1)
    errors = steps.rewards + DISCOUNT * values[1:] * ~steps.terminated - values[:-1]
    advantages = torch.zeros(HORIZON + 1, NUM_ENVS)
    for t in reversed(range(HORIZON)):
        advantages[t] = real[t] * (errors[t] + DISCOUNT * TRACE_DECAY * advantages[t + 1])
    choices = steps.observations[:-1], steps.actions, steps.extras["log_prob"]
    return [part[real] for part in (*choices, advantages[:-1], (advantages + values)[:-1])]


def improve(actor, critic, optimizer, observations, actions, before, advantages, returns):
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
            ratio = (actor(observations[rows]).log_prob(actions[rows]).sum(-1) - before[rows]).exp()
            gain = torch.min(
                ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows]
            )
            value_error = critic(observations[rows]).squeeze(-1) - returns[rows]
            optimizer.zero_grad()
            (0.5 * value_error.square().mean() - gain.mean()).backward()
            nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
            optimizer.step()


def episode_log(steps):
    """What RecordEpisodeStatistics has reported during this rollout."""
    reports = [infos for infos in steps.infos if "episode" in infos]
    returns = [float(r) for infos in reports for r in infos["episode"]["r"][infos["_episode"]]]
    scores = f", scoring {statistics.mean(returns):.1f}" if returns else ""
    return f"{len(returns)} episodes ended{scores}"


def train(envs, total_steps, seed=0, checkpoint=None):
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # The network is tiny, and the envs want the cores.
    (inputs,), (outputs,) = envs.single_observation_space.shape, envs.single_action_space.shape
    actor, critic = Actor(inputs, outputs), network(inputs, 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
    learner, done = [actor, critic, optimizer], 0
    envs.reset(seed=seed)
    if checkpoint and checkpoint.exists():
        done, states, generator, envs_state = torch.load(checkpoint)
        for part, state in zip(learner, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(generator)
        vecenv.load_state(envs, envs_state)  # The wrappers' statistics come back too.
        print(f"resuming after update {done}")

    updates = total_steps // (NUM_ENVS * HORIZON)
    for update in range(done + 1, updates + 1):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - (update - 1) / updates)
        # The seed comes from torch, so that a checkpoint covers the workers' draws.
        draws = int(torch.randint(2**31, ()))
        steps = vecenv.rollout(envs, actor.act, HORIZON, extras=True, seed=draws)
        improve(*learner, *with_advantages(critic, steps))
        if checkpoint:
            states = [part.state_dict() for part in learner]
            unfinished = checkpoint.with_suffix(".part")  # A kill must not leave half a file.
            torch.save((update, states, torch.get_rng_state(), vecenv.save_state(envs)), unfinished)
            unfinished.replace(checkpoint)
        print(f"update {update}: {episode_log(steps)}", flush=True)
    return actor


def mean_return(envs, actor):
    """The episodes' rewards are normalised, so the score comes from the log in their infos."""
    episodes = vecenv.collect(envs, actor.mean, episode_seeds=range(1000, 1008), infos=True)
    return statistics.mean(float(episode.infos[-1]["episode"]["r"]) for episode in episodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=31_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=pathlib.Path, help="a file to save to and resume from")
    arguments = parser.parse_args()
    with make_envs() as envs:
        actor = train(envs, arguments.steps, arguments.seed, arguments.checkpoint)
        weights = nn.utils.parameters_to_vector(actor.parameters()).detach().numpy()
        print(f"weights: {hashlib.sha256(weights).hexdigest()[:16]}")
        print(f"mean return: {mean_return(envs, actor):.1f}")
