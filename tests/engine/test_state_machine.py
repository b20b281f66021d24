"""The pool's table of states and transitions."""

import pytest

from vecenv._engine.pool.state import StateMachine


def test_the_machine_refuses_a_transition_that_its_table_lacks():
    machine = StateMachine("Test", 1)
    for event in (machine.finish, machine.hand_back, machine.time_out, machine.give_up):
        with pytest.raises(RuntimeError, match="the pool is idle"):
            event()
    machine.begin()
    with pytest.raises(RuntimeError, match="the pool is working, not idle"):
        machine.begin()
