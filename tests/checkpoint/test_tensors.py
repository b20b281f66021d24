"""Checkpoints of envs that hold torch's tensors and generators, or SciPy's distributions."""

import numpy as np
import pytest
import scipy.stats
import torch

import vecenv
from tests.checkpoint.checkpoint_envs import holding
from tests.support import assert_resumes

pytestmark = pytest.mark.peers


def _tensors(env):
    def advance(held):
        weights, optimizer, data, shared, array = held
        weights.square().sum().backward()
        if env.state[2] % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        array += 1
        return weights.tolist(), data.tolist(), shared.tolist()

    weights, array = torch.nn.Parameter(torch.ones(3)), np.zeros(4, np.float32)
    optimizer = torch.optim.Adam([weights], 0.1)
    return (weights, optimizer, weights.detach()[1:], torch.from_numpy(array)[1:], array), advance


def test_gradients_and_memory_that_tensors_share():
    assert_resumes(
        *(vecenv.SyncVectorEnv(holding(_tensors)) for _ in "ab"), moments=(1, 2), steps=5
    )

    def hooked(env):
        tensor = torch.ones(1, requires_grad=True)
        tensor.register_hook(abs)
        return tensor, id

    with pytest.raises(ValueError, match="would lose its hooks"):
        vecenv.save_state(vecenv.SyncVectorEnv(holding(hooked)))


def _more_tensors(env):
    def advance(held):
        table, row, negated, computed, growing = held
        table += 1
        computed *= 2
        growing.resize_(len(growing) + 100)
        return row.tolist(), negated.tolist(), computed.tolist(), len(growing)

    table, computed = torch.zeros(4, 2), torch.ones(1, requires_grad=True) * 2
    negated = torch.tensor([1 + 2j]).conj().imag
    return (table, table[1].numpy(), negated, computed, torch.zeros(2)), advance


def test_an_array_inside_a_tensor_and_tensors_that_are_not_plain():
    assert_resumes(*(vecenv.SyncVectorEnv(holding(_more_tensors)) for _ in "ab"), (1, 2), 3)


def test_a_frozen_distribution_draws_from_the_targets_global_generator():
    def make(env):
        return (scipy.stats.norm(), torch.default_generator), lambda held: held[0].rvs()

    envs = vecenv.SyncVectorEnv(holding(make, 3))
    vecenv.load_state(envs, vecenv.save_state(envs))
    assert len(set(envs.step([0] * 3)[4]["seen"])) == 3
    assert envs.envs[0].held[1] is torch.default_generator
