"""Save every registered env of some packages at several points, and resume it in a new process.

For example: python -m benchmarks.sweep ale_py
"""

import argparse
import collections
import importlib
import multiprocessing
import re
import statistics
import warnings

import gymnasium

import vecenv
from benchmarks.harness import show
from vecenv._data.differences import Comparison

SAVE_POINTS, STEPS_AFTER = (0, 7, 60), 25
ENVS_PER_PROCESS = {"highway_env": 1}
"""Twelve for other packages. Some of highway-env's change classes that its other envs use."""


def _build(package, env_id):
    warnings.simplefilter("ignore")
    importlib.import_module(package)
    return vecenv.SyncVectorEnv([lambda: gymnasium.make(env_id, disable_env_checker=True)])


def _step(package, envs, action):
    result = envs.step(action)
    if package == "highway_env":
        # Its reset reports an action from an unseeded space, and that action's rewards.
        for key in ("action", "rewards"):
            result[4].pop(key, None)
    return result


def record(package, env_id):
    """The states, the actions and their results; or why there are none."""
    try:
        envs = _build(package, env_id)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        actions = [envs.action_space.sample() for _ in range(SAVE_POINTS[-1] + STEPS_AFTER)]
        with _build(package, env_id) as trial:
            trial.reset(seed=0)
            trial.step(actions[0])
    except Exception as error:
        return f"does not run ({type(error).__name__})"
    states, results = {}, []
    with envs:
        for step, action in enumerate(actions):
            try:
                states |= {step: vecenv.save_state(envs)} if step in SAVE_POINTS else {}
            except ValueError as error:
                return "refused " + re.search(r"`.*?`", str(error))[0]
            results.append(_step(package, envs, action))
    return states, actions, results


def resume(package, env_id, states, actions, results):
    for start, state in states.items():
        with _build(package, env_id) as envs:
            try:
                vecenv.load_state(envs, state)
            except ValueError as error:
                return "LOAD REFUSED " + " ".join(re.findall(r"^- (`.*?`)", str(error), re.M))
            for step in range(start, start + STEPS_AFTER):
                result = _step(package, envs, actions[step])
                if where := Comparison().first_difference(results[step], result):
                    return f"WRONG at step {step}, from {start}: {where[:60]}"
    return "exact"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="+")
    rows = []
    for package in parser.parse_args().packages:
        importlib.import_module(package)
        env_ids = [
            env_id
            for env_id, spec in gymnasium.registry.items()
            if str(spec.entry_point).startswith(f"{package}.")
            and (package != "ale_py" or env_id.startswith("ALE/"))
        ]
        outcomes, sizes = collections.defaultdict(list), []
        new_process = multiprocessing.get_context("spawn").Pool
        with (
            new_process(1, maxtasksperchild=ENVS_PER_PROCESS.get(package, 12)) as source,
            new_process(1, maxtasksperchild=ENVS_PER_PROCESS.get(package, 12)) as target,
        ):
            for env_id in env_ids:
                outcome = source.apply(record, (package, env_id))
                if not isinstance(outcome, str):
                    sizes.append(len(outcome[0][SAVE_POINTS[-1]]))
                    outcome = target.apply(resume, (package, env_id, *outcome))
                outcomes[outcome].append(env_id)
        size = f"{statistics.median(sizes):,.0f}"
        for outcome, ids in outcomes.items():
            rows.append((package, outcome, len(ids), size, " ".join(ids[:3])))
    show("Checkpoints", ("package", "outcome", "envs", "median bytes", "such as"), rows)
