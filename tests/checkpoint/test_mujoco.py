"""Checkpoints of MuJoCo. `tox -e metaworld` runs them on version 3.3.0 too."""

import copy
import functools
import importlib.metadata
import types

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.ant_v5 import AntEnv
from packaging.version import Version

import vecenv
from tests.support import assert_identical, assert_resumes, play
from tests.toy_envs import Counter

pytestmark = pytest.mark.peers

_BODY = '<body name="b{0}" pos="{0} 0 1"><joint name="j{0}" type="slide"/><geom size=".1"/></body>'
_PID = """<extension><plugin plugin="mujoco.pid"><instance name="pid"><config key="kp" value="4"/>
</instance></plugin></extension><actuator><plugin joint="j0" plugin="mujoco.pid" instance="pid"/>
</actuator>"""


def _model(bodies=1, more=""):
    world = "".join(map(_BODY.format, range(bodies)))
    return mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{world}</worldbody>{more}</mujoco>")


class Falls(Counter):
    def __init__(self, more=""):
        super().__init__(length=4)
        self.model = _model(more=more)
        self.data = mujoco.MjData(self.model)

    def step(self, action):
        mujoco.mj_step(self.model, self.data)
        return *super().step(action)[:4], {"seen": repr([self.data.qpos.tolist(), self.more()])}

    def more(self):
        return self.data.model is self.model


class Recompiles(Falls):
    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.model = _model(int(self.np_random.integers(1, 5)))
        self.data = mujoco.MjData(self.model)
        self.position = self.data.qpos[:1]
        return result

    def more(self):
        return super().more(), self.position.tolist()


class CompilesLate(Recompiles):
    def __init__(self):
        super().__init__()
        self.model = self.data = None


class Randomises(Falls):
    def __init__(self):
        super().__init__()
        self.gravity, self.options = self.model.opt.gravity[2:], self.model.opt

    def reset(self, **arguments):
        result = super().reset(**arguments)
        draws = self.np_random.random(4)
        self.gravity[0], self.options.timestep = -draws[0], draws[1] / 100
        self.model.body_gravcomp[1], self.model.vis.global_.fovy = draws[2], 40 + draws[3]
        return result

    def more(self):
        return super().more(), self.model.vis.global_.fovy, self.model.body_gravcomp.tolist()


class HasAHelper(Counter):
    def __init__(self):
        super().__init__(length=4)
        data = mujoco.MjData(model := _model())
        self.position = data.qpos[:1]
        self.helper = types.SimpleNamespace(model=model, data=data)

    def step(self, action):
        mujoco.mj_step(self.helper.model, self.helper.data)
        return *super().step(action)[:4], {"position": self.position.copy()}


@pytest.mark.parametrize(
    "env_fn",
    [Recompiles, CompilesLate, Randomises, HasAHelper, functools.partial(gymnasium.make, "Ant-v5")],
)
def test_it_resumes_and_can_be_copied(env_fn):
    source, target = (vecenv.SyncVectorEnv([env_fn] * 2) for _ in "ab")
    assert_resumes(source, target)
    assert_identical(play(copy.deepcopy(target), 3), play(target, 3))


def test_the_renderer_follows_a_model_that_is_replaced():
    def build(name):
        return vecenv.SyncVectorEnv([lambda: gymnasium.make("Hopper-v5", xml_file=name)])

    source, target = build("hopper.xml"), build("hopper.xml")
    env = source.envs[0].unwrapped
    spec = mujoco.MjSpec.from_file(env.fullpath)
    spec.worldbody.add_site()
    env.model = spec.compile()
    env.data = mujoco.MjData(env.model)
    assert_resumes(source, target, moments=(2,))
    env = target.envs[0].unwrapped
    assert env.model.nsite == 1 and env.mujoco_renderer.data is env.data


_REFUSED = {"plugin": _PID}
if hasattr(mujoco.mjtEnableBit, "mjENBL_SLEEP"):
    _REFUSED["sleeping"] = '<option><flag sleep="enable"/></option>'


@pytest.mark.parametrize("cause", _REFUSED)
def test_what_mujoco_cannot_save_is_refused(cause):
    with pytest.raises(ValueError, match=rf"`Falls.model`.*{cause}"):
        vecenv.save_state(vecenv.SyncVectorEnv([functools.partial(Falls, _REFUSED[cause])]))


class Discrete(AntEnv):
    def __init__(self, is_split):
        super().__init__()
        self.model.opt.integrator, self.is_split = mujoco.mjtIntegrator.mjINT_DISCRETE, is_split

    def _step_mujoco_simulation(self, ctrl, n_frames):
        self.data.ctrl[:] = ctrl
        for step in [mujoco.mj_step2, mujoco.mj_step1] if self.is_split else [mujoco.mj_step]:
            step(self.model, self.data)


@pytest.mark.skipif(not hasattr(mujoco.mjtIntegrator, "mjINT_DISCRETE"), reason="it is new")
@pytest.mark.parametrize("is_split", [False, True])
def test_the_fields_that_mujocos_pickle_omits_come_back(is_split):
    source, target = (vecenv.SyncVectorEnv([functools.partial(Discrete, is_split)]) for _ in "ab")
    assert_resumes(source, target, moments=(0, 1, 60))


def test_the_unused_indices_of_a_dense_solver_are_no_reason_to_refuse():
    def build():
        env = gymnasium.make("Walker2d-v5")
        env.unwrapped.model.opt.noslip_iterations = 5  # As in Adroit's models.
        return env

    envs = vecenv.SyncVectorEnv([build])
    envs.reset(seed=0)
    play(envs, 15)
    model, data = envs.envs[0].unwrapped.model, envs.envs[0].unwrapped.data
    data.qpos[1] -= 0.1
    mujoco.mj_forward(model, data)
    data.efc_AR_colind[:] = -7
    assert data.nefc
    vecenv.load_state(target := vecenv.SyncVectorEnv([build]), vecenv.save_state(envs))
    actions = np.ones((1, 6), np.float32)
    assert_identical(target.step(actions), envs.step(actions))


@pytest.mark.parametrize("place", ["attribute", "helper", "class", "factory"])
def test_an_env_that_could_bind_to_a_spec_is_refused(place):
    text = f"<mujoco><worldbody>{_BODY.format(0)}</worldbody></mujoco>"
    spec = mujoco.MjSpec.from_string(text)

    class Binds(Counter):
        shared = spec if place == "class" else None

        def __init__(self, spec):
            super().__init__()
            self.model = spec.compile()
            self.data = mujoco.MjData(self.model)
            self.kept = {"attribute": spec, "helper": [spec.body("b0")]}.get(place)

    def build_with_its_own():
        return Binds(mujoco.MjSpec.from_string(text))

    env_fn = functools.partial(Binds, spec) if place == "factory" else build_with_its_own
    with pytest.raises(ValueError, match=r"signature.*MjSpec"):
        vecenv.save_state(vecenv.SyncVectorEnv([env_fn]))


@pytest.mark.metaworld
def test_meta_world():
    def build():
        return gymnasium.make("metaworld:Meta-World/MT1", env_name="push-v3", seed=0)

    source, target = (vecenv.SyncVectorEnv([build]) for _ in "ab")
    assert_resumes(source, target, moments=(0, 9, 480), steps=14)
    assert_identical(play(copy.deepcopy(source), 5), play(source, 5))


@pytest.mark.metaworld
def test_dm_control_resumes_or_is_refused_where_unpickling_changes_it(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    from dm_control import suite

    class Walks(Counter):
        def __init__(self):
            super().__init__(length=99)
            self.physics = suite.load("walker", "walk").physics

        def step(self, action):
            self.physics.set_control(np.full(6, action / 10))
            self.physics.step(10)
            return *super().step(action)[:4], {"position": self.physics.data.qpos.copy()}

    envs = vecenv.SyncVectorEnv([Walks])
    if Version(importlib.metadata.version("dm_control")) >= Version("1.0.54"):
        assert_resumes(envs, vecenv.SyncVectorEnv([Walks]), moments=(0, 30))
        return
    play(envs, 30)
    with pytest.raises(ValueError, match=r"Walks\.physics.*qacc_warmstart"):
        vecenv.save_state(envs)
