"""Where Gymnasium 1.4.0 is wrong, and we differ on purpose: docs/compatibility.rst."""

import collections
import copy
import functools
import threading

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import vecenv
from tests.support import MODES, assert_identical
from tests.toy_envs import Counter, Fixed, Point, Sampler, counters, fixed, uneven_counters
from vecenv._data.values import object_array
from vecenv._engine.streams import uncounted


@pytest.mark.everywhere
def test_mixed_infos_lose_nothing(backend):
    cases = {
        "promoted": ([0, 0.75, 1], np.array([0, 0.75, 1])),
        "none": ([1, None, 2], object_array([1, None, 2])),
        "ragged": ([np.ones(3), np.ones(3), np.ones(1)],) * 2,
        "widths": (
            [np.array(["a"]), np.array(["b"]), np.array(["long"])],
            np.array([["a"], ["b"], ["long"]]),
        ),
        "kept": ([1, 2.0, True], np.array([1, 2, 1])),
        "precision": ([np.float32(1), np.float32(2), 0.1], np.array([1, 2, 0.1])),
        "huge": ([0.5, 1.5, 2**53 + 1], object_array([0.5, 1.5, 2**53 + 1])),
        "wide": ([1, 2, 2**70], object_array([1, 2, 2**70])),
        "text": ([1, 2, "3"], object_array([1, 2, "3"])),
        "dict": ([{"a": 1}, {"a": 2}, 3], object_array([{"a": 1}, {"a": 2}, 3])),
    }
    envs = backend(
        fixed("info", [{key: given[row] for key, (given, _) in cases.items()} for row in range(3)])
    )
    for infos in (envs.reset()[1], envs.step(np.zeros(3, int))[4]):
        for key, (_, expected) in cases.items():
            assert_identical(
                infos[key], object_array(expected) if key == "ragged" else expected, key
            )


def test_final_values_are_those_from_before_the_reset(backend):
    class ReusesInfo(Counter):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"state": self.state}

        def step(self, action):
            return *super().step(action)[:4], {"state": self.state}

    envs = backend([lambda: ReusesInfo(length=1)] * 2, autoreset_mode="SameStep")
    envs.reset()
    observations, *_, infos = envs.step(np.array([4, 5]))
    assert observations.tolist() == infos["state"].tolist() == [[0, 1, 0, 0]] * 2
    expected = [[0, 0, 1, 4], [0, 0, 1, 5]]
    assert (
        np.stack(infos["final_obs"]).tolist() == infos["final_info"]["state"].tolist() == expected
    )


def test_a_reset_after_the_end_cancels_the_autoreset(backend):
    envs = backend(counters(2, length=1))
    envs.reset()
    assert envs.step(np.array([1, 1]))[2].all()
    envs.reset()
    assert envs.step(np.array([4, 5]))[0].tolist() == [[0, 1, 1, 4], [1, 1, 1, 5]]


def test_the_options_dict_is_untouched(backend):
    envs = backend(counters(3))
    envs.reset()
    options = {"reset_mask": np.array([False, True, False]), "level": 2}
    for episode in (1, 2):
        assert envs.reset(options=options)[0][:, 1].tolist() == [0, episode, 0]
    assert list(options) == ["reset_mask", "level"]
    assert envs.get_attr("last_options") == (None, {"level": 2}, None)


@pytest.mark.everywhere
def test_spaces_of_no_fixed_size(backend):
    space = spaces.Dict(
        array=spaces.Box(0, 1, (2,)),
        text=spaces.Text(9),
        choice=spaces.OneOf([spaces.Discrete(3), spaces.Text(2)]),
        sequence=spaces.Sequence(spaces.Discrete(3)),
        graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
        custom=Point(),
    )
    observations, _ = backend([functools.partial(Sampler, space)] * 3).reset(seed=0)
    for row in range(3):
        expected = Sampler(space).reset(seed=row)[0]
        assert_identical({key: batch[row] for key, batch in observations.items()}, expected)


_BYTES = spaces.Box(0, 255, (3,), np.uint8)


@pytest.mark.parametrize(
    "bad",
    [np.ones(1, np.uint8), [0.7, 3, 1], np.array([1, 300, 1]), None, [1, [2], 3], ["1", "2", "3"]],
)
def test_an_observation_that_does_not_fit(backend, bad):
    space = spaces.Dict({"pixels": _BYTES})
    envs = backend(fixed("observation", [{"pixels": [1, 2, 3]}, {"pixels": bad}], space=space))
    with pytest.raises(ValueError, match=r"observation\['pixels'\] of env 1"):
        envs.reset()


@pytest.mark.parametrize(
    "bad", [np.ones(1, np.uint8), np.ones((1, 3), np.uint8), np.array([1, -1, 1], np.int8)]
)
def test_a_step_checks_its_observation_too(bad):
    envs = vecenv.SyncVectorEnv(fixed("observation", [np.ones(3, np.uint8), bad], space=_BYTES))
    with pytest.raises(ValueError, match="observation of env 1"):
        envs.step(np.zeros(2, int))


def test_a_missing_key_is_named():
    envs = vecenv.SyncVectorEnv(fixed("observation", [{}], space=spaces.Dict({"pixels": _BYTES})))
    with pytest.raises(ValueError, match=r"\['pixels'\] of env 0 is missing"):
        envs.reset()


def test_casts_that_lose_nothing(backend):
    envs = backend(
        fixed(
            "observation", [[1, 2, 3], np.zeros(3), np.arange(6, dtype=np.uint8)[::2]], space=_BYTES
        )
    )
    assert_identical(
        envs.step(np.zeros(3, int))[0], np.array([[1, 2, 3], [0, 0, 0], [0, 2, 4]], np.uint8)
    )
    envs = backend(fixed("observation", [np.array([0.1])], space=spaces.Box(0, 1, (1,))))
    assert_identical(envs.reset()[0], np.array([[0.1]], np.float32))


def test_the_wrong_number_of_actions(backend):
    envs = backend(counters(3))
    envs.reset()
    for actions in (np.ones(2, int), np.ones(4, int), [1, 1], []):
        with pytest.raises(ValueError, match="for 3 envs"):
            envs.step(actions)
    with pytest.raises(TypeError, match="for 3 envs"):
        envs.step(1)
    assert envs.step([1, 2, 3])[0][:, 2].tolist() == [1, 1, 1]


def test_an_env_may_edit_or_keep_its_action(backend):
    class Edits(Fixed):
        def step(self, action):
            action += 1
            return super().step(action)

    envs = backend([lambda: Edits(action_space=spaces.Box(-9, 9, (2,)))] * 2)
    for actions in (
        np.zeros((2, 2), np.float32),
        np.ones((2, 2)),
        [np.full(2, 2.0), np.full(2, 2.0)],
    ):
        before = copy.deepcopy(actions)
        envs.step(actions)
        assert_identical(actions, before)
    assert np.array(envs.get_attr("received")).tolist() == [[[1, 1], [2, 2], [3, 3]]] * 2


def test_actions_keep_their_values_and_dtype(backend):
    envs = backend([functools.partial(Fixed, action_space=spaces.Box(-9, 9, (1,)))] * 3)
    frozen = np.full((3, 1), 2, np.float32)
    frozen.flags.writeable = False
    batches = [
        np.full((3, 1), 0.1),
        np.full((3, 1), 3, np.int8),
        [[0.1], [0.2], [0.3]],
        np.ones((3, 2)),
        frozen,
    ]
    for actions in batches:
        envs.step(actions)
    for row, received in enumerate(envs.get_attr("received")):
        assert_identical(received, [actions[row] for actions in batches])


def test_actions_may_be_reused_once_step_async_returns(backend):
    envs = backend(counters(3, delay=0.02))
    envs.reset()
    actions = np.array([1, 2, 3])
    envs.step_async(actions)
    actions[:] = 0
    assert envs.step_wait()[1].tolist() == [1, 2, 3]


def test_rewards(backend):
    envs = backend(fixed("reward", [np.array([1.5]), 2, np.float32(3)]))
    assert_identical(envs.step(np.zeros(3, int))[1], np.array([1.5, 2, 3]))
    for bad in (None, "1", np.ones(2)):
        with pytest.raises(ValueError, match="reward of env 1"):
            backend(fixed("reward", [0.0, bad])).step(np.zeros(2, int))


def test_each_worker_has_its_own_global_random_stream(workers):
    def draws(env_fns):
        np.random.seed(1)
        with uncounted(), workers(env_fns, num_workers=2) as envs:  # As in a new run.
            values = envs.call("run", lambda: np.random.random())
        assert np.random.random() == np.random.RandomState(1).random()
        return values

    first = draws(counters(2))
    assert first[0] != first[1]
    assert draws(counters(2)) == first
    assert (
        draws([lambda: np.random.seed(5) or Counter()] * 2)
        == (np.random.RandomState(5).random(),) * 2
    )


def test_factories_that_cannot_work(backend):
    env = Counter()
    if backend.is_packed:
        with pytest.raises(ValueError, match=r"envs \d and \d returned the same object"):
            backend([lambda: env] * 4)
    with pytest.raises(ValueError, match="at least one env"):
        backend([])
    with pytest.raises(TypeError, match="factory of env 0 must be a function"):
        backend([env])
    with pytest.raises(TypeError, match="factory of env 1 returned None"):
        backend([Counter, lambda: None])


def test_a_step_after_the_end_with_autoreset_disabled(backend):
    envs = backend(uneven_counters(5, 1, 1), autoreset_mode="Disabled")
    envs.reset()
    envs.step([0, 0, 0])
    for name, row in ((r"envs \[1, 2\]", 1), ("env 2", 2)):
        with pytest.raises(ResetNeeded, match=name) as caught:
            envs.step([0, 0, 0])
        assert isinstance(caught.value, AssertionError)
        envs.reset(options={"reset_mask": np.arange(3) == row})
    assert envs.step([0, 0, 0])[0][:, 2].tolist() == [2, 1, 1]


@pytest.mark.everywhere
def test_large_messages_pass_both_ways(backend):
    blob = np.random.default_rng(0).bytes(5_000_000)
    envs = backend([Fixed] * 3)
    envs.set_attr("info", {"blob": blob})
    assert envs.step(np.zeros(3, int))[4]["blob"].tolist() == [blob] * 3
    envs.set_attr("info", {})
    assert envs.step(np.zeros(3, int))[4] == {}


@pytest.mark.parametrize("mode", MODES[:2])
def test_nothing_returned_changes_later(backend, mode):
    class Hoards(Counter):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Tuple(
                [self.observation_space, spaces.Sequence(spaces.Discrete(9))]
            )
            self.log = []

        def reset(self, **arguments):
            return (super().reset(**arguments)[0], self.log), {"log": self.log}

        def step(self, action):
            self.log.append(action)
            state, *outcome, _ = super().step(action)
            return (state, self.log), *outcome, {"log": self.log, "deep": {"state": state}}

    envs = backend([Hoards] * 2, autoreset_mode=mode)
    returned, copies = [], []
    for step in range(8):
        returned.append(envs.step(np.array([step, step])) if step else envs.reset())
        copies.append(copy.deepcopy(returned[-1]))
    envs.close()
    assert_identical(returned, copies)


def test_envs_may_share_an_array_in_their_infos(backend):
    scratches = collections.defaultdict(lambda: np.zeros(1))

    class Shares(Counter):
        def step(self, action):
            scratch = scratches[threading.get_ident()]  # Two threads would race for one.
            scratch[0] = action
            return *super().step(action)[:4], {"scratch": scratch}

    assert backend([Shares] * 3).step([1, 2, 3])[4]["scratch"].tolist() == [[1], [2], [3]]
