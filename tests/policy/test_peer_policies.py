"""Policies of torch, SB3 and JAX."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.wrappers import vector

import vecenv
from tests.policy.test_rollout_under_wrappers import PENDULUMS, wrap
from tests.support import assert_identical, run_script
from tests.toy_envs import Fixed, counters
from vecenv import collect, rollout
from vecenv.compat import sb3
from vecenv.wrappers import TorchWrapper

pytestmark = pytest.mark.peers


@pytest.fixture
def pendulums():
    with vecenv.SharedMemoryVectorEnv(PENDULUMS, num_workers=2) as envs:
        yield envs


@pytest.mark.parametrize(
    ("algorithm", "options"), [("PPO", {}), ("PPO", {"use_sde": True}), ("SAC", {"buffer_size": 9})]
)
def test_sb3s_predict_is_not_refused(pendulums, algorithm, options):
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", "Pendulum-v1", **options)
    pendulums.reset(seed=0)
    rollout(pendulums, lambda rows: model.predict(rows)[0], 2)
    steps = rollout(pendulums, lambda rows: model.predict(rows, deterministic=True)[0], 3)
    expected = [model.predict(rows, deterministic=True)[0] for rows in steps.observations[:-1]]
    np.testing.assert_allclose(steps.actions, expected, atol=1e-5)


def test_batch_norm_is_refused_while_it_trains():
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 9))

    def policy(rows):
        return net(torch.as_tensor(rows)).argmax(1)

    with vecenv.SharedMemoryVectorEnv(counters(4), num_workers=2) as bare:
        for envs in (bare, TorchWrapper(bare)):
            envs.reset()
            net.eval()
            rollout(envs, policy, 2)
            net.train()
            with pytest.raises(ValueError, match=r"(running_mean|num_batches).*eval\(\)"):
                rollout(envs, policy, 2)


def test_a_torch_policy_gives_the_envs_no_tensors():
    make = functools.partial(gymnasium.make, "FrozenLake-v1")  # It looks its action up in a dict.
    for envs in (vecenv.SyncVectorEnv([make] * 2), gymnasium.vector.SyncVectorEnv([make] * 2)):
        episodes = collect(envs, lambda rows: torch.ones(len(rows), dtype=int), n_episode=3, seed=0)
        assert all(episode.actions.tolist() == [1] * len(episode) for episode in episodes)
    env = gymnasium.wrappers.TimeLimit(Fixed(), 1)
    collect(env, lambda rows: torch.ones(1, requires_grad=True), n_episode=1)
    assert isinstance(env.unwrapped.received[0], np.generic)


def test_under_torch_wrapper_it_is_the_same_in_tensors(pendulums):
    def policy(rows, infos, starts):
        assert isinstance(rows, torch.Tensor)
        return rows[:, :1].clamp(-2, 2), {"seen": rows}

    envs, (peer, _) = TorchWrapper(wrap(pendulums)[0]), wrap(vecenv.SyncVectorEnv(PENDULUMS))
    for each in (envs, peer):
        each.reset(seed=0)
    for _ in range(2):
        ours = rollout(envs, policy, 6, inputs=["infos", "starts"], extras=True)
        theirs = rollout(peer, lambda rows: np.float32(rows[:, :1]).clip(-2, 2), 6)
        assert torch.equal(ours.extras["seen"], ours.observations[:-1])
        for name in ("observations", "actions", "rewards", "truncated", "starts"):
            np.testing.assert_allclose(getattr(ours, name).numpy(), getattr(theirs, name), 1e-6)
        assert isinstance(ours.infos[2 if _ == 0 else 0]["episode"]["r"], torch.Tensor)
        assert "6 steps of 3 envs" in repr(ours)
    actions = np.ones((3, 1), np.float32)
    assert_identical(envs.step(torch.as_tensor(actions))[3].numpy(), peer.step(actions)[3])
    with pytest.raises(TypeError, match="TorchWrapper outermost"):
        rollout(vector.NormalizeReward(envs), policy, 1)


@pytest.mark.thorough
def test_jax(tmp_path):
    body = """
        import jax, jax.numpy as jnp

        class Splits:
            def __init__(self, key):
                self.key = key

            def __call__(self, rows):
                self.key, own = jax.random.split(self.key)
                return jax.random.randint(own, (len(rows),), 0, 9)

        @jax.jit
        def act(rows):
            return jnp.asarray(rows)[:, 2].astype(int) + 1

        def with_keys(rows, memory, starts):
            pairs = jax.vmap(jax.random.split)(memory)
            draws = jax.vmap(jax.random.uniform)(pairs[:, 1])
            return act(rows), pairs[:, 0], {"draw": draws}

        with vecenv.AsyncVectorEnv(counters(2), num_workers=1, context="spawn") as envs:
            envs.reset()
            for key in (jax.random.PRNGKey(0), jax.random.key(0)):
                try:
                    vecenv.rollout(envs, Splits(key), 2)
                except ValueError as error:
                    print(str(error).split("`")[1].split(".")[1])
            print(vecenv.rollout(envs, act, 3).actions[:, 1])
            print(vecenv.collect(envs, act, n_episode=3)[2].actions)
            keys = jax.random.split(jax.random.PRNGKey(0), 2)
            envs.reset()
            steps = vecenv.rollout(envs, with_keys, 3, memory=keys, extras=True)
            first, _ = vecenv.collect(envs, with_keys, n_episode=2, memory=keys, extras=True)
            draws = steps.extras["draw"]
            print(len(np.unique(draws)), (draws[:, 0] == first.extras["draw"]).all())
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "key\nkey\n[1 2 3]\n[1 2 3]\n6 True\n", result.stdout + result.stderr


def test_the_callers_no_grad_holds_in_the_workers(backend):
    envs, network = backend(counters(2)), torch.nn.Linear(1, 1)

    def policy(rows):
        return [1] * len(rows), {"has_grad": [network(torch.ones(1)).requires_grad] * len(rows)}

    with torch.no_grad():
        assert not rollout(envs, policy, 2, extras=True).extras["has_grad"].any()
    assert rollout(envs, policy, 2, extras=True).extras["has_grad"].all()


def test_jaxs_typed_keys_are_refused_with_a_way_on(tmp_path):
    body = """
        import jax
        from tests.toy_envs import counters

        keys = jax.random.split(jax.random.key(0), 2)
        vecenv.rollout(vecenv.SyncVectorEnv(counters(2)), print, 1, memory=keys)
    """
    assert "Pass `jax.random.key_data(keys)`" in run_script(tmp_path, body).stderr


def _network():
    layers = torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
    return torch.nn.Sequential(*layers).eval()


def _parametrized(parametrization):
    network = _network()
    parametrization(network[0])
    return network.eval()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda: _parametrized(torch.nn.utils.parametrizations.weight_norm), None),
        (lambda: _parametrized(torch.nn.utils.parametrizations.spectral_norm), None),
        (lambda: _parametrized(torch.nn.utils.weight_norm), None),
        (lambda: torch.jit.script(_network()), None),
        (lambda: torch.jit.script(_network()), "forward"),
        (lambda: torch.jit.trace(_network(), torch.ones(2, 3)), None),
        (lambda: torch.nn.Sequential(torch.jit.script(_network()), torch.nn.Tanh()), None),
    ],
)
def test_a_network_that_pickle_refuses_acts_with_its_latest_weights(pendulums, make, method):
    network, envs = make(), TorchWrapper(pendulums)
    policy = getattr(network, method) if method else network
    envs.reset(seed=0)
    for _ in range(2):
        steps = rollout(envs, policy, 3)
        expected = torch.stack([policy(rows) for rows in steps.observations[:-1]])
        torch.testing.assert_close(steps.actions, expected.detach(), atol=1e-5, rtol=1e-4)
        expected.sum().backward()
        torch.optim.SGD(network.parameters(), 0.01).step()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_scripted_network_is_refused_while_its_batch_norm_trains():
    network = torch.jit.script(_network())
    with TorchWrapper(vecenv.SharedMemoryVectorEnv(PENDULUMS, num_workers=1)) as envs:
        envs.reset(seed=0)
        rollout(envs, network, 2)
        with pytest.raises(ValueError, match=r"running_mean.*eval\(\)"):
            rollout(envs, network.train(), 2)


_model = None


def _by_global_model(rows):
    return _model.predict(rows)[0]


def test_the_refusal_of_an_sb3_model_shows_a_way_that_works(pendulums, monkeypatch):
    with contextlib.closing(sb3.DummyVecEnv(PENDULUMS)) as own_envs:
        model = stable_baselines3.SAC("MlpPolicy", own_envs, buffer_size=99).learn(6)
        monkeypatch.setitem(globals(), "_model", model)
        pendulums.reset(seed=0)
        for policy in (model.predict, lambda rows: model.predict(rows)[0], _by_global_model):
            with pytest.raises((vecenv.WorkerError, TypeError), match=r"network = model\.policy"):
                rollout(pendulums, policy, 2)
        network = model.policy
        steps = rollout(pendulums, lambda rows: network.predict(rows, deterministic=True)[0], 3)
    expected = [model.predict(rows, deterministic=True)[0] for rows in steps.observations[:-1]]
    np.testing.assert_allclose(steps.actions, expected, atol=1e-5)
