"""PPO learns CartPole-v1 through SharedMemoryVectorEnv. Needs vecenv[torch].

With --checkpoint it can be killed at any moment: run again, it ends with the weights of an unbroken
run. With --rollout the workers run the actor themselves.
"""

import argparse
import hashlib
import pathlib

import gymnasium
import torch
from torch import nn

import vecenv
from vecenv.wrappers import TorchWrapper

NUM_ENVS, HORIZON, EPOCHS, MINIBATCHES = 64, 64, 4, 8
DISCOUNT, TRACE_DECAY, CLIP, LEARNING_RATE = 0.99, 0.9, 0.2, 4e-3


def make_envs(vector_class=vecenv.SharedMemoryVectorEnv):
    env_fns = [lambda: gymnasium.make("CartPole-v1")] * NUM_ENVS
    return TorchWrapper(vector_class(env_fns))


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def act(actor, observations):
    return torch.multinomial(actor(observations).softmax(-1), 1).squeeze(-1)


def step_in_the_caller(envs, actor, observation):
    """Observations (one step more), actions, rewards and the two flags, time first."""
    observations, steps = [observation], []
    for _ in range(HORIZON):
        action = act(actor, observations[-1])
        observation, *outcome, _ = envs.step(action)
        observations.append(observation)
        steps.append((action, *outcome))
    return torch.stack(observations), *map(torch.stack, zip(*steps, strict=True))


def step_in_the_workers(envs, actor, observation):
    """The same. The seed comes from torch, so that a checkpoint covers the workers' draws."""
    seed = int(torch.randint(2**31, ()))
    steps = vecenv.rollout(envs, lambda rows: act(actor, rows), HORIZON, seed=seed)
    return steps.observations, steps.actions, steps.rewards, steps.terminated, steps.truncated


@torch.no_grad()
def with_advantages(critic, ended, observations, actions, rewards, terminated, truncated):
    # The step after an ending only resets the env, so it is not `real`.
    real = ~torch.cat([ended[None], (terminated | truncated)[:-1]])
    values = critic(observations).squeeze(-1)
    errors = rewards + DISCOUNT * values[1:] * ~terminated - values[:-1]
    advantages = torch.zeros(HORIZON + 1, NUM_ENVS)
    for t in reversed(range(HORIZON)):
        advantages[t] = real[t] * (errors[t] + DISCOUNT * TRACE_DECAY * advantages[t + 1])
    batch = (observations[:-1], actions, advantages[:-1], (advantages + values)[:-1])
    return [part[real] for part in batch]


def log_probability(actor, observations, actions):
    return actor(observations).log_softmax(-1).gather(1, actions[:, None]).squeeze(-1)


def improve(actor, critic, optimizer, observations, actions, advantages, returns):
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    before = log_probability(actor, observations, actions).detach()
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
            ratio = (log_probability(actor, observations[rows], actions[rows]) - before[rows]).exp()
            gain = torch.min(
                ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows]
            )
            value_error = critic(observations[rows]).squeeze(-1) - returns[rows]
            optimizer.zero_grad()
            (0.5 * value_error.square().mean() - gain.mean()).backward()
            optimizer.step()


def train(envs, total_steps, seed=0, gather=step_in_the_caller, checkpoint=None):
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # The network is tiny, and the envs want the cores.
    actor, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
    learner = [actor, critic, optimizer]
    done, observation, ended = 0, envs.reset(seed=seed)[0], torch.zeros(NUM_ENVS, dtype=torch.bool)
    if checkpoint and checkpoint.exists():
        done, observation, ended, states, generator, envs_state = torch.load(checkpoint)
        for part, state in zip(learner, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(generator)
        vecenv.load_state(envs, envs_state)
        print(f"resuming after update {done}")

    updates = total_steps // (NUM_ENVS * HORIZON)
    for update in range(done + 1, updates + 1):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - (update - 1) / updates)
        observations, *_, terminated, truncated = steps = gather(envs, actor, observation)
        improve(*learner, *with_advantages(critic, ended, *steps))
        observation, ended = observations[-1].clone(), terminated[-1] | truncated[-1]
        if checkpoint:
            states = [part.state_dict() for part in learner]
            run = update, observation, ended, states, torch.get_rng_state(), vecenv.save_state(envs)
            unfinished = checkpoint.with_suffix(".part")  # A kill must not leave half a file.
            torch.save(run, unfinished)
            unfinished.replace(checkpoint)
            print(f"saved update {update}", flush=True)
    return actor


def mean_return(envs, actor):
    tasks = range(1000, 1000 + NUM_ENVS)
    episodes = vecenv.collect(envs, lambda rows: actor(rows).argmax(-1), episode_seeds=tasks)
    return sum(episode.rewards.sum() for episode in episodes) / len(episodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150_000)
    parser.add_argument("--rollout", action="store_true", help="run the actor in the workers")
    parser.add_argument("--checkpoint", type=pathlib.Path, help="a file to save to and resume from")
    arguments = parser.parse_args()
    gather = step_in_the_workers if arguments.rollout else step_in_the_caller
    with make_envs() as envs:
        actor = train(envs, arguments.steps, gather=gather, checkpoint=arguments.checkpoint)
        weights = nn.utils.parameters_to_vector(actor.parameters()).detach().numpy()
        print(f"weights: {hashlib.sha256(weights).hexdigest()[:16]}")
        print(f"mean return: {mean_return(envs, actor):.1f}")
