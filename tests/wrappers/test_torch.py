import functools
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import vecenv
from tests.data.test_lending import Screen
from tests.support import assert_identical, assert_resumes, run_script
from tests.toy_envs import Counter, Fixed, Sampler, Watched, counters, uneven_counters
from vecenv._engine.streams import uncounted
from vecenv.testing import assert_venvs_equal
from vecenv.wrappers import ActionLimit, TorchWrapper

pytestmark = pytest.mark.peers

_NESTED = spaces.Dict(
    pair=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(3)]), name=spaces.Text(3)
)


def test_nested_results_and_actions(backend):
    env_fns = [functools.partial(Sampler, _NESTED, _NESTED["pair"])] * 2
    envs, plain = TorchWrapper(backend(env_fns)), vecenv.SyncVectorEnv(env_fns)
    envs.reset(seed=0)
    plain.reset(seed=0)
    actions = envs.sample()
    observations, rewards, terminated, truncated, infos = envs.step(actions)
    expected = plain.step(tuple(part.numpy() for part in actions))
    assert_identical(tuple(part.numpy() for part in observations["pair"]), expected[0]["pair"])
    assert observations["name"] == expected[0]["name"]
    assert_identical(rewards.numpy(), expected[1].astype(np.float32))
    assert terminated.dtype == truncated.dtype == infos["_gain"].dtype == torch.bool
    assert_identical(infos["gain"].numpy(), expected[4]["gain"])
    assert_identical(infos["action"], expected[4]["action"])


def test_a_same_step_ending():
    envs = TorchWrapper(vecenv.SyncVectorEnv(uneven_counters(1, 5), autoreset_mode="SameStep"))
    envs.reset()
    infos = envs.step(torch.tensor([4, 5]))[4]
    assert (
        torch.equal(infos["final_obs"][0], torch.tensor([0.0, 0, 1, 4]))
        and infos["final_obs"][1] is None
    )
    assert torch.equal(infos["final_info"]["t"], torch.tensor([1, 0]))


def test_a_single_env():
    env = TorchWrapper(gymnasium.make("FrozenLake-v1"), reward_dtype=torch.float64)
    assert isinstance(env, gymnasium.Wrapper)
    env.reset(seed=0)
    *tensors, info = env.step(env.sample())
    assert [(t.shape, t.dtype) for t in tensors] == [
        ((), d) for d in (torch.int64, torch.float64, torch.bool, torch.bool)
    ]
    assert info["prob"].item() == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    "make",
    [
        Counter,
        lambda: vecenv.SyncVectorEnv(counters(1)),
        lambda: vecenv.SharedMemoryVectorEnv(counters(1), copy=False),
    ],
)
def test_no_returned_tensor_changes(make):
    with TorchWrapper(make()) as env:
        first, _ = env.reset()
        env.step(env.sample())
    assert first.flatten().tolist() == [0, 0, 0, 0]


def test_a_copy_that_the_env_made_is_not_made_again():
    class Spy(vecenv.SyncVectorEnv):
        def step(self, actions):
            self.returned = super().step(actions)
            return self.returned

    inner = Spy(counters(2))
    assert np.shares_memory(
        TorchWrapper(inner).step(np.array([0, 0]))[0].numpy(), inner.returned[0]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_action_that_requires_grad(dtype):
    env = TorchWrapper(Fixed(action_space=spaces.Box(0, 9, (2,))))
    action = torch.ones(2, dtype=dtype, requires_grad=True) * 2
    env.step(action)
    action.detach().zero_()
    assert_identical(env.unwrapped.received, [np.full(2, 2, np.float32)])


def test_another_device_and_a_tensor_as_reset_mask():
    envs = TorchWrapper(vecenv.SyncVectorEnv(counters(2)), device="meta")
    envs.reset()
    observations, infos = envs.reset(options={"reset_mask": torch.tensor([True, False])})
    assert observations.device.type == infos["start"].device.type == "meta"


@pytest.mark.parametrize(
    "inner", [Counter, lambda: vecenv.SyncVectorEnv(counters(2), autoreset_mode="SameStep")]
)
def test_collect_and_budgets_work_through_it(inner):
    (episode,) = vecenv.collect(
        TorchWrapper(inner()), lambda rows: rows[:, 2].long() + 1, n_episode=1
    )
    assert episode.observations[:, 3].tolist() == [0, *episode.actions] == [0, 1, 2, 3]
    env = ActionLimit(TorchWrapper(inner()), 1)
    env.reset()
    assert env.step(env.env.sample())[3].all()


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"vecenv\[torch\]"):
        TorchWrapper(Counter())


def test_beneath_a_budget():
    env = ActionLimit(TorchWrapper(Counter()), 99)
    assert len(vecenv.collect(env, lambda rows: rows[:, 2].long(), n_episode=1)[0]) == 3
    envs = ActionLimit(
        TorchWrapper(vecenv.SyncVectorEnv(counters(1), autoreset_mode="SameStep")), 1
    )
    envs.reset()
    assert torch.equal(
        envs.step(torch.tensor([4]))[4]["final_obs"][0], torch.tensor([0.0, 0, 1, 4])
    )


def test_observations_have_their_spaces_float_dtype():
    def build():
        return gymnasium.wrappers.TimeLimit(Fixed(None, np.ones(1), spaces.Box(0, 1, (1,))), 1)

    envs = TorchWrapper(vecenv.SyncVectorEnv([build], autoreset_mode="SameStep"))
    envs.reset()
    assert (
        envs.step([0])[4]["final_obs"][0].dtype
        == TorchWrapper(build()).reset()[0].dtype
        == torch.float32
    )


def test_tensors_can_be_compared():
    pair = [TorchWrapper(vecenv.SyncVectorEnv(counters(2, length=n))) for n in (3, 4)]
    with pytest.raises(AssertionError, match="step 2, env 0 differs in terminated"):
        assert_venvs_equal(*pair, 9)


def test_an_env_can_use_torch_in_a_worker_forked_after_the_caller_did():
    def compute():
        return float(torch.ones(2_000_000).mul(2).sum())

    assert compute() == 4e6  # Starts OpenMP's threads, which a fork leaves behind.
    with vecenv.AsyncVectorEnv(counters(1), context="fork") as envs:
        envs.call_async("run", compute)
        assert envs.call_wait(timeout=15) == (4e6,)


def test_infos_at_the_edge_of_what_torch_holds():
    info = {"hash": 2**63 + 1, "precise": np.longdouble(1)}
    infos = TorchWrapper(vecenv.SyncVectorEnv([lambda: Fixed(info)] * 2)).reset()[1]
    assert infos["hash"].dtype == torch.uint64 and infos["hash"].tolist() == [2**63 + 1] * 2
    assert_identical(infos["precise"].tolist(), [np.longdouble(1)] * 2)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_each_worker_has_its_own_torch_stream(context):
    def draws():
        torch.manual_seed(1)
        with uncounted(), vecenv.AsyncVectorEnv(counters(2), context=context) as envs:
            values = envs.call("run", lambda: torch.rand(()).item())
        assert torch.equal(torch.get_rng_state(), torch.manual_seed(1).get_state())
        return values

    first = draws()
    assert first[0] != first[1] and (context == "spawn" or draws() == first)


def test_a_torch_policy_in_a_rollout(backend):
    network = torch.nn.Linear(4, 10)

    def policy(observations):
        choice = torch.distributions.Categorical(logits=network(torch.from_numpy(observations)))
        actions = choice.sample()
        return actions, {"log_prob": choice.log_prob(actions), "noise": torch.rand(len(actions))}

    envs, results, before = backend(counters(4)), [], torch.get_rng_state()
    for seed in (0, 0, 1):
        envs.set_attr("state", [np.zeros(4, np.float32) for _ in range(4)])
        envs.reset()
        results.append(vecenv.rollout(envs, policy, 5, extras=True, seed=seed))
    assert torch.equal(torch.get_rng_state(), before)
    assert_identical(results[0].extras, results[1].extras)
    assert len(np.unique([result.extras["noise"] for result in results])) == 40
    logits = network(torch.from_numpy(results[2].observations[:-1])).log_softmax(-1)
    expected = logits.gather(2, torch.from_numpy(results[2].actions)[..., None])[..., 0]
    np.testing.assert_allclose(results[2].extras["log_prob"], expected.detach(), atol=1e-5)


def test_a_policy_with_a_torch_generator_of_its_own():
    generator = torch.Generator().manual_seed(0)

    def policy(observations):
        return [1], {"noise": torch.rand(1, generator=generator)}

    with vecenv.AsyncVectorEnv(counters(2)) as envs:
        results = [vecenv.rollout(envs, policy, 3, extras=True, seed=s) for s in (0, 0, None, None)]
    assert_identical(results[0].extras, results[1].extras)
    assert len(np.unique([result.extras["noise"] for result in results])) == 3 * 3 * 2


def test_a_tensors_rows_travel_without_its_storage(backend):
    whole = torch.zeros(1000, 2)
    envs = backend([lambda: Fixed({"row": whole[0]}, action_space=spaces.Box(0, 1, (2,)))] * 3)
    infos = envs.step(whole[:3])[4]
    rows = [*infos["row"], *(received[0] for received in envs.get_attr("received"))]
    assert len(rows) == 6 and max(row.untyped_storage().nbytes() for row in rows) <= 3 * 8


def test_a_lent_batch_that_is_held_as_a_tensor(backend):
    envs = TorchWrapper(backend([Screen] * 3))
    tensors = [envs.step(np.full(3, action))[0][1:] for action in (1, 2, 3, 5, 6, 7)]
    assert [tensor.unique().tolist() for tensor in tensors] == [[1], [2], [3], [5], [6], [7]]


def test_results_go_to_the_device_that_is_asked_for():
    """The only other device that every machine has is "meta". CUDA and MPS are not tested."""
    envs = vecenv.SyncVectorEnv([lambda: Fixed({"time": 0.5})])
    *results, infos = TorchWrapper(envs, "meta").step([0])
    assert {tensor.device.type for tensor in (*results, *infos.values())} == {"meta"}
    with torch.device("meta"):
        assert TorchWrapper(envs).step([0])[4]["time"].tolist() == [0.5]


def test_a_tensors_views_stay_views_in_a_checkpoint():
    env_fns = [lambda: Watched(torch.zeros(3, 3), lambda world: world[1:, 2])]
    assert_resumes(vecenv.SyncVectorEnv(env_fns), vecenv.SyncVectorEnv(env_fns))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_factory_that_holds_a_tensor_is_rebuilt_as_it_was():
    lengths = torch.tensor([50])
    env_fns = [lambda: Counter(length=int(lengths[0]))]
    with vecenv.AsyncVectorEnv(env_fns, on_failure="restart") as envs:
        lengths[0] = 60
        envs.processes[0].kill()
        assert envs.step([1])[3].all() and envs.get_attr("length") == (50,)


def _lstm_policy(lstm, observations, memory, starts):
    for part in memory:
        part[starts] = 0
    rows = torch.as_tensor(observations)[:, 2:]
    # One row at a time, so that no row's last bits depend on its batch.
    steps = [lstm(rows[[at]], tuple(part[[at]] for part in memory)) for at in range(len(rows))]
    memory = tuple(map(torch.cat, zip(*steps, strict=True)))
    return (memory[0].sum(1) > 0).long(), memory


def test_an_lstm_gives_the_same_in_a_rollout_and_in_collect(backend):
    torch.manual_seed(0)
    policy = functools.partial(_lstm_policy, torch.nn.LSTMCell(2, 3))
    memory = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
    envs, results = backend(counters(3, length=6)), []
    for each in (envs, vecenv.SyncVectorEnv(counters(3, length=6))):
        each.reset()
        results.append(vecenv.rollout(each, policy, 6, memory=memory))
    assert all(map(torch.equal, results[0].memory, results[1].memory))
    assert not results[0].memory[0].requires_grad and memory[0].sum() == 9
    for each in (envs, TorchWrapper(envs)):
        (episode,) = vecenv.collect(each, policy, n_episode=1, memory=memory)
        assert episode.actions.tolist() == results[0].actions[:, 0].tolist()


def test_collect_keeps_infos_under_same_step_autoreset():
    def policy(observations, infos):
        assert all(isinstance(column, torch.Tensor) for column in (observations, *infos.values()))
        return torch.ones(len(observations), dtype=int)

    envs = TorchWrapper(vecenv.SyncVectorEnv(uneven_counters(1, 2), autoreset_mode="SameStep"))
    episodes = vecenv.collect(envs, policy, n_episode=2, infos=True, inputs=["infos"])
    assert [episode.infos[-1] for episode in episodes] == [{"t": 1}, {"t": 2}]


@pytest.mark.parametrize("setting", ["torch.set_num_threads(2)", "pass"])
def test_forked_workers_run_a_network_that_the_caller_has_run(tmp_path, monkeypatch, setting):
    if setting == "pass":
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    body = f"""
        import torch
        {setting}
        network, rows = torch.nn.Linear(512, 512), torch.ones(512, 512)
        network(rows).relu().sum()
        with vecenv.AsyncVectorEnv(counters(1), context="fork") as envs:
            envs.call_async("run", lambda: len(network(rows).relu()))
            print(envs.call_wait(40))
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "(512,)\n", result.stderr


def test_cuda_means_the_gpu_that_is_current_at_construction(monkeypatch):
    """With no GPU at hand, only torch's answer about the current one is simulated."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    envs = vecenv.SyncVectorEnv([Counter])
    wrappers = [TorchWrapper(envs, name) for name in ("cuda", torch.device("cuda"), "cuda:1")]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)  # As in a new thread or a worker.
    assert [str(each._converter.device) for each in wrappers] == ["cuda:3", "cuda:3", "cuda:1"]
