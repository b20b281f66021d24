"""In a worker process, each env has the global generators to itself."""

import contextlib
import functools
import pickle
import random

import gymnasium
import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.engine import drawing_envs
from tests.engine.drawing_envs import AsyncDrawer, Drawer, are_distinct, drawers, draws, seed_all
from tests.support import MODES, assert_identical, assert_same_rollout, run_script
from vecenv._engine.streams import uncounted

_THOROUGH = pytest.mark.thorough
_TORCH = pytest.param("torch", marks=pytest.mark.peers)
each_kind = pytest.mark.parametrize("kind", ["uniform", "normal", "random", "gauss", _TORCH])
contexts = pytest.mark.parametrize(
    "context", ["fork", "spawn", pytest.param("forkserver", marks=_THOROUGH)]
)


def _gymnasiums(env_fns, **options):
    return contextlib.closing(gymnasium.vector.AsyncVectorEnv(env_fns, **options))


def _after_seeding(env_fns, num_workers, callers_seed=3, play=draws, **options):
    """As a new run of a seeded program would, to which this is the first vector env."""
    seed_all(callers_seed, env_fns[0].args[0] == "torch")
    with (
        uncounted(),
        vecenv.SharedMemoryVectorEnv(env_fns, num_workers=num_workers, **options) as envs,
    ):
        return np.column_stack([envs.get_attr("birthmark"), play(envs)])


# Envs that seed the global generators


def test_an_env_that_seeds_numpy_draws_as_it_does_alone(workers):
    env_fns = drawers("uniform", seeds=True)
    ours = draws(workers(env_fns), 2, seed=0)
    assert round(ours[0, 1], 4) == 0.7152
    assert ours.tolist() == [np.random.RandomState(at).random(3).tolist() for at in range(4)]


@each_kind
@pytest.mark.parametrize("mode", MODES)
def test_envs_that_seed_do_as_under_gymnasium(kind, mode):
    env_fns = drawers(kind, 3, seeds=True)
    with (
        _gymnasiums(env_fns, autoreset_mode=mode) as theirs,
        vecenv.SharedMemoryVectorEnv(env_fns, num_workers=2, autoreset_mode=mode) as ours,
    ):
        if mode is vecenv.AutoresetMode.SAME_STEP:  # Its two classes order the info differently.
            assert_identical(draws(ours, 40, seed=7), draws(theirs, 40, seed=7))
        else:
            assert assert_same_rollout(ours, theirs, 40)
        assert_identical(ours.call("draw"), theirs.call("draw"))
        mask = np.array([False, True, False])
        assert_identical(*(e.reset(seed=5, options={"reset_mask": mask}) for e in (ours, theirs)))
        assert_identical(ours.call("draw"), theirs.call("draw"))


@pytest.mark.parametrize("kind", ["normal", "gauss"])
def test_async_envs_that_seed_do_as_plain_ones_do_under_gymnasium(kind):
    with (
        _gymnasiums(drawers(kind, seeds=True)) as theirs,
        vecenv.AsyncVectorEnv(drawers(kind, cls=AsyncDrawer, seeds=True), num_workers=1) as ours,
    ):
        assert assert_same_rollout(ours, theirs, 40)


def test_envs_that_draw_from_different_generators():
    env_fns = [functools.partial(Drawer, kind, True) for kind in ("normal", "gauss") * 2]
    with _gymnasiums(env_fns) as theirs, vecenv.AsyncVectorEnv(env_fns, num_workers=1) as ours:
        assert assert_same_rollout(ours, theirs, 40)


@pytest.mark.parametrize("kind", ["normal", "random"])
def test_an_env_that_seeds_at_once_and_draws_much_later(kind):
    env_fns = drawers(kind, 2, seeds=True, starts=50)
    with _gymnasiums(env_fns) as theirs, vecenv.AsyncVectorEnv(env_fns, num_workers=1) as ours:
        assert assert_same_rollout(ours, theirs, 90)


def _seeded_by_its_factory(seed):
    seed_all(seed)
    return Drawer("normal")


def test_factories_that_seed_do_as_under_gymnasium():
    env_fns = [functools.partial(_seeded_by_its_factory, seed) for seed in range(3)]
    with _gymnasiums(env_fns) as theirs, vecenv.AsyncVectorEnv(env_fns, num_workers=1) as ours:
        assert_identical(draws(ours), draws(theirs))


def test_a_seeded_reset_does_not_undo_a_factorys_seed():
    env_fns = [functools.partial(_seeded_by_its_factory, seed) for seed in range(3)]
    with _gymnasiums(env_fns) as theirs, vecenv.AsyncVectorEnv(env_fns, num_workers=1) as ours:
        assert_identical(draws(ours, seed=0), draws(theirs, seed=0))


def _replays_a_draw():
    state = pickle.loads(pickle.dumps(np.random.get_state()))
    first = np.random.normal()
    np.random.set_state(state)
    return first == np.random.normal()


def test_an_env_can_keep_and_restore_numpys_state():
    with vecenv.AsyncVectorEnv(drawers("normal", 2), num_workers=1) as envs:
        for _ in range(2):  # With and without the second normal of a pair.
            assert envs.call("run", _replays_a_draw) == (True, True)


# Envs that only draw


@each_kind
@pytest.mark.parametrize("seed", [None, 1])
def test_draws_follow_from_the_callers_seed_for_any_number_of_workers(kind, seed):
    run = functools.partial(_after_seeding, drawers(kind), play=lambda envs: draws(envs, 40, seed))
    first = run(1)
    assert are_distinct(first)
    assert_identical([run(2), run(4)], [first, first])
    assert are_distinct(first[:, 0], run(1, callers_seed=4)[:, 0])


@pytest.mark.parametrize("kind", ["normal", "random"])
@pytest.mark.parametrize("starts", [1, 10])
def test_envs_that_begin_to_draw_in_their_first_steps(kind, starts):
    env_fns = drawers(kind, starts=starts)
    first = _after_seeding(env_fns, 1, play=lambda envs: draws(envs, 40))
    assert are_distinct(first[:, 20:])
    assert_identical(_after_seeding(env_fns, 4, play=lambda envs: draws(envs, 40)), first)


@pytest.mark.parametrize("kind", ["normal", "random"])
def test_envs_that_begin_to_draw_late_get_sound_noise(kind):
    late = _after_seeding(drawers(kind, starts=50), 2, play=lambda envs: draws(envs, 1500))
    assert are_distinct(late[:, 80:])


def test_async_envs_draw_alike_for_any_number_of_workers():
    env_fns = drawers("normal", cls=AsyncDrawer)
    assert_identical(_after_seeding(env_fns, 1), _after_seeding(env_fns, 4))


@_THOROUGH
@pytest.mark.parametrize("kind", ["normal", "random", _TORCH])
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_draws_are_the_same_for_any_start_method(kind, context):
    env_fns = drawers(kind)
    assert_identical(_after_seeding(env_fns, 2, context=context), _after_seeding(env_fns, 1))


@_THOROUGH
def test_draws_are_the_same_in_every_run(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    body = """
        import random
        from tests.engine.drawing_envs import drawers, draws
        for kind, seed in [("random", random.seed), ("normal", np.random.seed)]:
            seed(0)
            with vecenv.AsyncVectorEnv(drawers(kind), num_workers=2) as envs:
                print(draws(envs).tolist())
    """
    first, second = (run_script(tmp_path, body).stdout.splitlines() for _ in range(2))
    assert len(first) == 2 and first == second


@pytest.mark.parametrize("kind", ["uniform", "random", _TORCH])
@pytest.mark.parametrize("seed", [None, 0])
def test_vector_envs_that_are_open_together_share_no_stream(kind, seed):
    seed_all(0, kind == "torch")
    build = functools.partial(vecenv.SharedMemoryVectorEnv, drawers(kind), num_workers=2)
    with build() as training, build() as evaluation:
        assert are_distinct(draws(training, seed=seed), draws(evaluation, seed=seed))


@pytest.mark.parametrize("kind", ["uniform", "random", _TORCH])
def test_vector_envs_in_turn_share_no_stream_though_the_caller_seeds_alike(kind):
    def run():
        seed_all(0, kind == "torch")
        with vecenv.AsyncVectorEnv(drawers(kind, 2)) as envs:
            return draws(envs)

    assert are_distinct(run(), run(), run())


@pytest.mark.parametrize("kind", ["normal", "random", _TORCH])
def test_a_stream_that_its_env_has_not_touched_starts_from_the_seed_of_its_reset(kind):
    def evaluate(seed, num_workers):
        env_fns = drawers(kind, 2, starts=1)
        with vecenv.AsyncVectorEnv(env_fns, num_workers=num_workers) as envs:
            return draws(envs, 30, seed)[:, 1:]

    seed_all(0, kind == "torch")
    first = evaluate(100, 1)
    assert are_distinct(first, evaluate(200, 1), evaluate(300, 2))
    assert_identical([evaluate(100, 1), evaluate(100, 2)], [first, first])


@pytest.mark.posix
def test_auto_does_not_count_its_probes():
    spec = gymnasium.envs.registration.EnvSpec("Drawer-v0", lambda: Drawer("uniform"))

    def run(mode):
        seed_all(11)
        options = {"context": "fork"}
        with uncounted(), vecenv.make_vec(spec, 2, mode, options) as envs:
            return envs.get_attr("birthmark")

    assert run("auto") == run("shared_memory")


@pytest.mark.parametrize("kind", ["normal", "random"])
def test_an_env_that_draws_late_uses_its_workers_stream_whatever_its_neighbour_does(kind):
    def late_draws(neighbour):
        env_fns = [functools.partial(Drawer, kind, starts=starts) for starts in (30, neighbour)]
        return _after_seeding(env_fns, 1, play=lambda envs: draws(envs, 600))[0]

    assert_identical(late_draws(neighbour=0), late_draws(neighbour=10**6))


@pytest.mark.peers
@pytest.mark.posix
def test_an_env_imports_torch_beside_a_finder_that_lacks_find_spec(tmp_path):
    body = """
        from tests.engine.drawing_envs import are_distinct, drawers, draws

        class OldFinder:
            def find_module(self, name, path=None):
                return None

        sys.meta_path.insert(0, OldFinder())
        with vecenv.AsyncVectorEnv(drawers("torch", 2), num_workers=1, context="fork") as envs:
            print(are_distinct(draws(envs)))
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "True\n", result.stderr


@pytest.mark.peers
def test_no_evaluation_goal_is_a_training_goal_on_sb3s_front():
    from stable_baselines3.common import vec_env

    from vecenv.compat import sb3

    for cls in (vec_env.DummyVecEnv, functools.partial(sb3.SubprocVecEnv, start_method="fork")):
        seed_all(0)
        with (
            contextlib.closing(cls(drawers("uniform", 2))) as training,
            contextlib.closing(cls(drawers("uniform", 2))) as evaluation,
        ):
            assert are_distinct(*(e.reset() for e in (training, evaluation) for _ in range(3)))


@pytest.mark.parametrize("fault", [toy_envs.kill, toy_envs.throw(KeyError)], ids=["dies", "raises"])
def test_a_rebuilt_env_does_not_replay_its_draws_and_runs_repeat(fault):
    class Fragile(Drawer):
        def step(self, action):
            if action == 9:
                fault()
            return super().step(action)

    def play(envs):
        before = draws(envs, 1)
        assert envs.step([0, 0, 0, 9])[4]["restarted"][3]
        return np.column_stack([before, envs.get_attr("birthmark"), draws(envs)])

    env_fns = drawers("normal", cls=Fragile)
    first, second = (_after_seeding(env_fns, 2, play=play, on_failure="restart") for _ in range(2))
    assert are_distinct(first[3]) and are_distinct(np.delete(first, 3, axis=1))
    assert_identical(first[:2], second[:2])
    # With no seed, a rebuilt env's first reset has one from the system.
    assert first[3, 3] == second[3, 3]


# The user's own generators


def _restored():
    generator = np.random.default_rng()
    generator.bit_generator.state = np.random.default_rng(5).bit_generator.state
    return generator


_GENERATORS = {
    "jumped": lambda: np.random.Generator(np.random.PCG64(42).jumped(1)),
    "wide seed": lambda: np.random.default_rng(2**127 + 5),
    "restored": _restored,
    "small seed": lambda: np.random.default_rng(42),
    "no seed": np.random.default_rng,
}


@contexts
def test_a_generator_in_a_factory_is_copied_as_it_is(context):
    generators = [make() for make in _GENERATORS.values()]
    env_fns = [functools.partial(Drawer, generator.random) for generator in generators]
    with vecenv.AsyncVectorEnv(env_fns, num_workers=2, context=context) as envs:
        ours = np.column_stack([envs.get_attr("birthmark"), draws(envs)])
    assert_identical(ours, np.array([each.random(ours.shape[1]) for each in generators]))


@pytest.mark.posix
@pytest.mark.parametrize("kind", ["seeded", "unseeded"])
def test_a_generator_of_a_module_is_copied_as_under_gymnasium(kind):
    with (
        _gymnasiums(drawers(kind, 2), context="fork") as theirs,
        vecenv.AsyncVectorEnv(drawers(kind, 2), context="fork") as ours,
    ):
        assert_identical(draws(ours), draws(theirs))


@pytest.mark.peers
@pytest.mark.parametrize("has_neighbours", [False, True])
def test_workers_start_their_gpus_from_different_seeds(monkeypatch, has_neighbours):
    """Torch keeps the last seed that was meant for the GPUs, and applies it when CUDA starts."""
    import torch

    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    # With a CUDA build, an earlier test's optimizer may have made torch skip that call in a fork.
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: False)
    torch.manual_seed(5)
    env_fns = [lambda: Drawer(lambda: seeds[-1] % 2**40 / 2**40)] * (2 + 2 * has_neighbours)
    with vecenv.AsyncVectorEnv(env_fns, num_workers=2, context="fork") as envs:
        assert are_distinct(envs.reset()[0][[0, -1]], [5 / 2**40])
    assert seeds == [5]


# The caller's generators


@each_kind
def test_the_sync_class_shares_the_callers_generators(kind):
    def run(cls):
        seed_all(0, kind == "torch")
        with contextlib.closing(cls(drawers(kind))) as envs:
            return draws(envs, seed=1), drawing_envs.DRAWS[kind]()

    assert_identical(run(vecenv.SyncVectorEnv), run(gymnasium.vector.SyncVectorEnv))


def test_the_thread_class_shares_the_callers_generators():
    seed_all(0)
    with vecenv.ThreadVectorEnv(drawers("uniform"), num_workers=2) as envs:
        ours = [*envs.get_attr("birthmark"), *draws(envs, seed=1).flat, np.random.random()]
    assert sorted(ours) == sorted(np.random.RandomState(0).random(len(ours)))


def test_building_a_vector_env_does_not_advance_the_callers_generators(backend):
    def two_draws(between):
        seed_all(0)
        np.random.normal(), random.gauss(0, 1)
        between()
        return np.random.normal(size=3).tolist(), [random.gauss(0, 1) for _ in range(3)]

    assert two_draws(lambda: backend(toy_envs.counters(2)).reset(seed=0)) == two_draws(int)
