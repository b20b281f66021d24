"""What the caller has shared between processes stays shared."""

import contextlib
import functools
import multiprocessing
import time

import gymnasium
import pytest

import vecenv
from tests.support import run_script
from tests.toy_envs import Counter

contexts = pytest.mark.parametrize(
    "context", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.thorough)]
)


class SelfPlay(Counter):
    def __init__(self, opponent=None):
        super().__init__()
        self.opponent = opponent

    def reset(self, *, seed=None, options=None):
        if options:
            self.opponent = options["opponent"]
        return super().reset(seed=seed)

    def face(self, opponent):
        self.opponent = opponent

    def strength(self):
        return self.opponent.weight.item()


def _network(is_shared=True):
    import torch

    network = torch.nn.Linear(1, 1)
    _learn(network, 1)
    return network.share_memory() if is_shared else network


def _learn(network, weight):
    network.weight.data.fill_(weight)


def _hand_over(envs, network, how):
    envs.set_attr("opponent", network) if how == "set_attr" else envs.call("face", network)


@pytest.mark.peers
@pytest.mark.parametrize("how", ["set_attr", "call"])
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(
    "cls",
    [
        gymnasium.vector.AsyncVectorEnv,
        vecenv.AsyncVectorEnv,
        functools.partial(vecenv.AsyncVectorEnv, shared_memory=False, num_workers=1),
        functools.partial(vecenv.SharedMemoryVectorEnv, num_workers=2, on_failure="restart"),
    ],
    ids=["gymnasium", "async", "pipes", "packed"],
)
def test_a_network_follows_the_learner_if_it_is_shared(cls, is_shared, how):
    network = _network(is_shared)
    with contextlib.closing(cls([SelfPlay] * 3)) as envs:
        _hand_over(envs, network, how)
        _learn(network, 2)
        if is_shared or cls is not gymnasium.vector.AsyncVectorEnv:  # Its pickler shares them all.
            assert envs.call("strength") == (2 if is_shared else 1,) * 3


@pytest.mark.peers
@contexts
def test_a_shared_network_follows_the_learner_after_a_restart(context):
    built_with, set_later = _network(), _network()
    env_fns = [functools.partial(SelfPlay, built_with)] * 2
    with vecenv.AsyncVectorEnv(env_fns, num_workers=1, context=context, on_failure="restart") as e:
        for network in (built_with, set_later):
            if network is set_later:
                e.set_attr("opponent", network)
            e.processes[0].kill()
            e.reset()
            _learn(network, weight := 2 + (network is set_later))
            assert e.call("strength") == (weight,) * 2


@pytest.mark.peers
def test_a_shared_network_follows_the_learner_on_sb3s_front():
    from stable_baselines3.common import vec_env

    from vecenv.compat import sb3

    for cls in (vec_env.SubprocVecEnv, sb3.SubprocVecEnv):
        first, second = _network(), _network()
        with contextlib.closing(cls([SelfPlay] * 2, start_method="fork")) as envs:
            envs.set_attr("opponent", first, indices=0)
            envs.env_method("face", opponent=second, indices=1)
            _learn(first, 2), _learn(second, 3)
            assert envs.env_method("strength") == [2, 3]


@pytest.mark.peers
@pytest.mark.ray
@pytest.mark.parametrize("how", ["set_attr", "call"])
def test_a_shared_network_is_refused_on_ray(how):
    with vecenv.RayVectorEnv([SelfPlay], 1) as envs:
        with pytest.raises(TypeError, match=r"share_memory.*clone"):
            _hand_over(envs, _network(), how)
        assert envs.get_attr("opponent") == (None,)


def _reporter(queue, index):
    queue.put(index)
    return Counter(index)


@contexts
@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_a_queue_in_the_factories_delivers(context, kind):
    queue = getattr(multiprocessing.get_context(context), kind)()
    env_fns = [lambda at=at: _reporter(queue, at) for at in range(3)]
    with vecenv.AsyncVectorEnv(env_fns, num_workers=2, context=context, on_failure="restart") as e:
        get = functools.partial(queue.get, timeout=10) if kind == "Queue" else queue.get
        assert sorted(get() for _ in range(3)) == [0, 1, 2]
        e.call("run", functools.partial(time.sleep, 0.1))  # Its lock is free by then.
        e.processes[1].kill()
        e.reset()
        assert get() == 2
    queue.close()


@pytest.mark.peers
@pytest.mark.posix
def test_more_shared_tensors_than_a_fork_server_passes_descriptors(tmp_path):
    body = """
        import resource, torch
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        vecenv.AsyncVectorEnv(counters(1), context="forkserver").close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        tensors = [torch.zeros(1).share_memory_() for _ in range(600)]

        def build():
            env = Counter()
            env.read = lambda: [int(tensor) for tensor in tensors]
            return env

        with vecenv.AsyncVectorEnv([build] * 2, context="forkserver") as envs:
            for number, tensor in enumerate(tensors):
                tensor.fill_(number)
            print(envs.call("read") == (list(range(600)),) * 2)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "True\n", result.stderr


@pytest.fixture
def on_gpu(monkeypatch):
    """Makes a network look as one on a GPU does: torch calls every CUDA storage shared."""
    import torch

    addresses = set()

    def is_cuda(storage):
        return storage.data_ptr() in addresses

    def move(network):
        addresses.update(weight.data_ptr() for weight in network.parameters())
        return network

    monkeypatch.setattr(torch.UntypedStorage, "is_cuda", property(is_cuda))
    monkeypatch.setattr(torch.UntypedStorage, "is_shared", is_cuda)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: not is_cuda(tensor)))
    return move


@pytest.mark.peers
@pytest.mark.parametrize("how", ["set_attr", "call", "options"])
def test_a_network_on_a_gpu_is_copied(on_gpu, how):
    network = on_gpu(_network(is_shared=False))
    with vecenv.AsyncVectorEnv([SelfPlay] * 2) as envs:
        if how == "options":
            envs.reset(options={"opponent": network})
        else:
            _hand_over(envs, network, how)
        _learn(network, 2)
        assert envs.call("strength") == (1, 1)


@pytest.mark.peers
def test_a_network_on_a_gpu_in_a_factory_is_copied_for_a_restart_too(on_gpu):
    network = on_gpu(_network(is_shared=False))
    env_fns = [functools.partial(SelfPlay, network)]
    with vecenv.AsyncVectorEnv(env_fns, context="spawn", on_failure="restart") as envs:
        _learn(network, 2)
        assert envs.call("strength") == (1,)
        envs.processes[0].kill()
        envs.reset()
        assert envs.call("strength") == (1,)
