"""`vecenv.testing.assert_resumes`: the user's own proof that an env resumes."""

import functools
import os
import random

import gymnasium
import pytest

from tests.checkpoint.checkpoint_envs import holding
from tests.toy_envs import Counter
from vecenv import testing


class DrawsFromTheSystem(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"noise": random.SystemRandom().random()}


class CountsOutsidePython(Counter):
    def step(self, action):
        os.environ["STEPS_TAKEN"] = os.environ.get("STEPS_TAKEN", "") + "x"
        return *super().step(action)[:4], {"steps": len(os.environ["STEPS_TAKEN"])}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("env_fn", "error", "text"),
    [
        (CountsOutsidePython, AssertionError, r"before step 2, step 2 differs in info\['steps'\]"),
        (DrawsFromTheSystem, AssertionError, "not deterministic even without a checkpoint.*noise"),
        (holding(lambda env: (object(), id))[0], ValueError, "Holder.held"),
    ],
)
def test_assert_resumes_names_the_fault(env_fn, error, text):
    with pytest.raises(error, match=text):
        testing.assert_resumes(env_fn, 20)


@pytest.mark.thorough
def test_assert_resumes_passes_a_sound_env_and_ignores_what_it_is_told_to():
    assert testing.assert_resumes(functools.partial(gymnasium.make, "CartPole-v1"), 40) is None
    assert testing.assert_resumes(DrawsFromTheSystem, 3, ignore_info_keys=["noise"]) is None


def test_it_shows_that_results_depend_on_what_is_excluded():
    with pytest.raises(AssertionError, match="After loading the state"):
        testing.assert_resumes(
            lambda: gymnasium.make("CartPole-v1"), 3, exclude=["_np_random", "state"]
        )
