"""The AsyncState machine, against a model of it."""

import warnings

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import vecenv
from tests.toy_envs import counters
from vecenv import AlreadyPendingCallError, AsyncState, ClosedEnvironmentError, NoAsyncCallError

CALLS = st.sampled_from(["reset", "step", "call"])
ARGUMENTS = {"reset": (), "step": (np.array([1, 2]),), "call": ("index",)}


class Guards(RuleBasedStateMachine):
    envs = None

    @initialize(options=st.sampled_from([None, {}, {"shared_memory": False}, {"num_workers": 1}]))
    def build(self, options):
        env_fns = counters(2, length=10**6)
        self.envs = (
            vecenv.SyncVectorEnv(env_fns)
            if options is None
            else vecenv.AsyncVectorEnv(env_fns, **options)
        )
        self.pending, self.closed, self.steps, self.calls = None, False, 0, 0

    def _refused(self, method, *arguments):
        """Whether the model says that nothing can start now; if so, check the error."""
        self.calls += 1
        if self.closed or self.pending:
            with pytest.raises(
                ClosedEnvironmentError if self.closed else AlreadyPendingCallError
            ) as caught:
                method(*arguments)
            assert self.closed or caught.value.name == self.pending
        return self.closed or self.pending

    def _check(self, call, result):
        if call == "call":
            assert result == (0, 1)
        else:
            self.steps = self.steps + 1 if call == "step" else 0
            assert result[0][:, 2].tolist() == [self.steps] * 2

    @rule(call=CALLS)
    def start(self, call):
        method = getattr(self.envs, f"{call}_async")
        if not self._refused(method, *ARGUMENTS[call]):
            method(*ARGUMENTS[call])
            self.pending = call

    @rule(call=CALLS)
    def whole_call(self, call):
        method = getattr(self.envs, call)
        if not self._refused(method, *ARGUMENTS[call]):
            self._check(call, method(*ARGUMENTS[call]))

    @rule()
    def set_attr(self):
        if not self._refused(self.envs.set_attr, "delay", 0):
            self.envs.set_attr("delay", 0)

    @rule(call=CALLS, timeout=st.sampled_from([None, 30]))
    def wait(self, call, timeout):
        method = getattr(self.envs, f"{call}_wait")
        if self.closed or self.pending != call:
            with pytest.raises(
                ClosedEnvironmentError if self.closed else NoAsyncCallError
            ) as caught:
                method(timeout)
            assert self.closed or caught.value.name == call
        else:
            self._check(call, method(timeout))
            self.pending = None

    @precondition(lambda self: self.calls > 8)
    @rule(terminate=st.booleans())
    def close(self, terminate):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.envs.close(terminate=terminate)
        assert [w.category for w in caught] == [UserWarning] * bool(
            self.pending and not self.closed
        )
        self.closed = True

    @invariant()
    def agrees_with_the_model(self):
        assert self.envs.closed == self.closed
        assert self.closed or self.envs._state is AsyncState(self.pending or "default")

    def teardown(self):
        if self.envs:
            self.close(terminate=False)


TestGuards = Guards.TestCase
TestGuards.settings = settings(stateful_step_count=30)


def test_each_guard_on_each_backend(backend):
    with backend(counters(2)) as envs:
        with pytest.raises(NoAsyncCallError):
            envs.step_wait()
        envs.reset_async()
        with pytest.raises(AlreadyPendingCallError):
            envs.step([0, 0])
        envs.reset_wait()
    with pytest.raises(ClosedEnvironmentError):
        envs.step(np.array([0, 0]))
