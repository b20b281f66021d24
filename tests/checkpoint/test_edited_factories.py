"""A load must not undo an edit of a value that is written in a factory, nor refuse other edits."""

import dataclasses
import pickle
import re

import gymnasium
import pytest
from gymnasium.envs import classic_control  # noqa: F401 - the written factories use it

from tests.checkpoint.surrounded_envs import Reports, future
from vecenv import SyncVectorEnv, load_state, save_state
from vecenv._checkpoint.encoding import decode


class Maze(Reports):
    def __init__(self, width=5, height=5, mode="easy", folder="runs", verbose=0, **options):
        self.width, self.height, self.area = width, height, width * height
        self.mode, self.options, self.level = mode, options, 0

    def advance(self):
        self.level += 1
        return self.width, self.height, self.area, self.mode, self.options, self.level

    @classmethod
    def of(cls, side):
        return cls(side, side)


@dataclasses.dataclass
class Config:
    fee: float


def square_maze(side):
    return Maze(side, side)


def _written(code):
    """A factory that calls a function, as an edited script would have it."""
    namespace = dict(globals())
    *statements, expression = code.split("; ")
    exec(f"def make_env(): {'; '.join([*statements, f'return {expression}'])}", namespace)
    make_env = namespace["make_env"]
    return lambda: make_env()


def _long(value):
    return f"Maze(table={dict.fromkeys(range(40), [[value]] * 40)})"


_IMPORT = f"from {__name__} import Maze; "


@pytest.mark.parametrize(
    ("saved", "edited", "changes"),
    [
        ("Maze(7)", "Maze(9)", ["`Maze.width`: 7, now 9"]),
        ("Maze(7, 9)", "Maze(9, 7)", ["`Maze.width`: 7, now 9", "`Maze.height`: 9, now 7"]),
        ("Maze(width=7)", "Maze(height=7)", ["`Maze.width`: 7, now 5", "`Maze.height`: 5, now 7"]),
        ("Maze()", "Maze(mode='hard')", ["`Maze.mode`: 'easy', now 'hard'"]),
        ("Maze(is_dark=True)", "Maze(is_dark=False)", ["`Maze.is_dark`: True, now False"]),
        ("Maze()", "Maze(goal=-3)", ["`Maze.goal`: not set, now -3"]),
        ("Maze(goal=None)", "Maze()", ["`Maze.goal`: None, now not set"]),
        ("Maze(goal=[1, 2, 3])", "Maze(goal=[1, 2])", ["`Maze.goal`: [1, 2, 3], now [1, 2]"]),
        ("Maze(at={'x': 1, 'y': 2})", "Maze(at={'x': 1})", ["{'x': 1, 'y': 2}, now {'x': 1}"]),
        ("Maze(rules=Config(0.5))", "Maze(rules=Config(0.7))", ["`Config.fee`: 0.5, now 0.7"]),
        ("square_maze(7)", "square_maze(9)", ["`square_maze.side`: 7, now 9"]),
        (_IMPORT + "Maze(7)", _IMPORT + "Maze(9)", ["`Maze.width`: 7, now 9"]),
        ("Maze.of(7)", "Maze.of(9)", ["`of.side`: 7, now 9"]),
        pytest.param(_long(7), _long(9), ["`Maze.table`: a dict of 40, now with"], id="long"),
    ],
)
def test_an_edited_literal_is_refused(backend, saved, edited, changes):
    source, same, other = (backend([_written(code)]) for code in (saved, saved, edited))
    source.reset(seed=0)
    state, expected = save_state(source), future(source)
    with pytest.raises(ValueError, match="\n- ".join(map(re.escape, changes))):
        load_state(other, state)
    for target, way_on in [(same, {}), (other, {"force": True})]:
        load_state(target, state, **way_on)
        assert future(target) == expected


def test_an_edited_literal_is_refused_if_the_factory_holds_the_class():
    def factories(kind):
        return (lambda: kind(width=7)), (lambda: kind(width=9))

    source, target = (SyncVectorEnv([factory]) for factory in factories(Maze))
    with pytest.raises(ValueError, match=r"`Maze\.width`: 7, now 9"):
        load_state(target, save_state(source))


def test_an_edited_literal_is_refused_for_a_librarys_env_too():
    source, target = (
        SyncVectorEnv([_written(f"classic_control.PendulumEnv(g={g})")]) for g in (9.0, 1.6)
    )
    with pytest.raises(ValueError, match=r"`PendulumEnv.g`: 9\.0, now 1\.6"):
        load_state(target, save_state(source))


@pytest.mark.parametrize("when", ["save", "load"])
def test_the_names_in_the_refusal_keep_the_new_values_and_the_progress(when):
    source, target = (SyncVectorEnv([_written(f"Maze({n}, {n}, verbose={n})")]) for n in (1, 0))
    source.reset(seed=0)
    source.step([0])
    names = {"save": [], "load": []} | {when: ["Maze.width", "Maze.height", "Maze.verbose"]}
    load_state(target, save_state(source, exclude=names["save"]), exclude=names["load"])
    maze = target.envs[0]
    assert (maze.width, maze.height, maze.level) == (0, 0, 1)


@pytest.mark.parametrize(
    ("code", "name", "copy"),
    [
        ("square_maze({})", "square_maze.side", "Maze.width"),
        ("Maze(rules=Config({}))", "Config.fee", "Maze.options.rules.fee"),
    ],
)
def test_the_refusal_names_a_field_that_has_the_value_under_another_name(code, name, copy):
    source, target = (SyncVectorEnv([_written(code.format(value))]) for value in (7, 9))
    state = save_state(source)
    with pytest.raises(ValueError, match=re.escape(f"`{name}` is in `{copy}`")):
        load_state(target, state)
    load_state(target, state, exclude=[name, copy])
    maze = target.envs[0]
    assert maze.width == 9 or maze.options["rules"].fee == 9


def test_an_excluded_name_leaves_a_private_attribute_of_the_users_alone():
    source, target = (SyncVectorEnv([_written(f"Maze({width})")]) for width in (7, 9))
    source.envs[0]._width, target.envs[0]._width = 3, 0
    load_state(target, save_state(source), exclude=["width"])
    assert (target.envs[0].width, target.envs[0]._width) == (9, 3)


@pytest.mark.parametrize(
    "edited",
    [
        "Maze(7, mode='easy', folder='old')",
        "Maze(folder='old', width=7, height=5)",
        "Maze(7, folder='new')",
        "print(0, flush=False); Maze(7, folder='old')",
        "side = 7; Maze(side, folder='old')",
    ],
)
def test_an_edit_that_changes_no_setting_is_not_refused(edited):
    source, target = (SyncVectorEnv([_written(code)]) for code in ("Maze(7, folder='old')", edited))
    source.reset(seed=0)
    source.step([0])
    source.envs[0].width, source.envs[0].mode = 3, "hard"
    load_state(target, save_state(source))
    assert future(target) == future(source)


@pytest.mark.parametrize(
    ("code", "exclude"),
    [
        ("Maze(folder='hunter2')", []),
        ("Maze(folder={'token': 'hunter2'})", []),
        ("Maze(mode='hunter2')", ["mode"]),
        ("Maze(mode='hunter2')", ["Maze"]),
    ],
)
def test_a_text_that_no_saved_attribute_has_is_not_stored(code, exclude):
    state = save_state(SyncVectorEnv([_written(code)]), exclude=exclude)
    assert b"hunter2" not in pickle.dumps(decode(state))


@pytest.mark.peers
def test_an_excluded_keyword_keeps_its_new_value_in_mujoco():
    def hoppers(weight):
        return SyncVectorEnv([lambda: gymnasium.make("Hopper-v5", ctrl_cost_weight=weight)])

    target = hoppers(0.5)
    load_state(target, save_state(hoppers(0.1)), exclude=["weight", "ctrl_cost_weight"])
    assert target.get_attr("_ctrl_cost_weight") == (0.5,)


def test_the_refusal_of_an_edited_lambda_names_the_attribute_that_holds_it():
    def scaled(scale):
        transform = gymnasium.wrappers.TransformReward
        return SyncVectorEnv([lambda: transform(gymnasium.make("CartPole-v1"), scale)])

    source, target = scaled(lambda reward: 2 * reward), scaled(lambda reward: 3 * reward)
    source.reset(seed=0)
    with pytest.raises(ValueError, match=r"`scale` is in `TransformReward\.func`"):
        load_state(target, save_state(source))
    load_state(target, save_state(source), exclude=["scale", "TransformReward.func"])
    assert target.step([0])[1].tolist() == [3]
