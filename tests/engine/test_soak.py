"""A short run of benchmarks/soak.py, which asserts on every row."""

import pytest

from benchmarks import soak


@pytest.mark.parametrize(
    "options",
    [
        {"autoreset_mode": "NextStep"},
        {"autoreset_mode": "SameStep", "shared_memory": False},
        {"autoreset_mode": "Disabled"},
        soak.FIRST_READY,
    ],
)
@pytest.mark.thorough
def test_random_faults_give_no_wrong_row_and_no_leak(options):
    checked, faults, usages = soak.soak(20_000, 20, seed=1, **options)
    assert checked.env_steps >= 20_000
    assert set(faults) == {"kill", "hang", "freeze", "interrupt"}
    assert usages[0][1:] == usages[-1][1:]


def test_opening_and_closing_leaks_nothing():
    usages = soak.open_and_close(10)
    assert usages[0][1:] == usages[-1][1:]
