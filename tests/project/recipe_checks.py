"""Assertions that would crowd a recipe, by its title. They go on where its main block ends."""

import textwrap

_CHECKS = {
    "Filming an evaluation": """
        import os, moviepy
        assert os.listdir("videos") == ["worst-episode-0.mp4"]
        with moviepy.VideoFileClip("videos/worst-episode-0.mp4") as clip:
            frames = list(clip.iter_frames())
        # The length of a clip is rounded, which may cost a frame.
        assert len(frames) - len(worst) in (0, 1) and (frames[0] != frames[-1]).any()
    """,
    "Writing episodes to Minari as they end": """
        stored = minari.load_dataset("cartpole/lean-v0")
        env = stored.recover_environment()
        seeds = [int(each["seed"]) for each in stored.storage.get_episode_metadata(range(20))]
        assert sorted(seeds) == list(range(20))
        for seed, episode in zip(seeds, stored.iterate_episodes(), strict=True):
            first = env.reset(seed=seed)[0]
            seen, *outcomes, _ = zip(*map(env.step, episode.actions))
            assert np.array_equal(episode.observations, [first, *seen])
            kept = episode.rewards, episode.terminations, episode.truncations
            assert np.array_equal(kept, outcomes)
    """,
    "Resuming with argparse or Hydra": """
        import omegaconf, pytest
        def as_flags(steps, scale, resume):
            return argparse.Namespace(steps=steps, scale=scale, resume=resume)
        def as_hydras_config(*values):
            return omegaconf.OmegaConf.create(vars(as_flags(*values)))
        for make_args in (as_flags, as_hydras_config):
            train(make_args(20, 0.1, False))
            with pytest.raises(ValueError, match=r"args\\.scale"):
                train(make_args(30, 0.5, True))
            assert (train(make_args(30, 0.1, True)) == unbroken).all()
    """,
    "Resuming envs that share your global generators": """
        import pytest
        with vecenv.SyncVectorEnv([make_env] * 2) as later:
            with pytest.raises(ValueError, match="np.random"):
                vecenv.load_state(later, state)
    """,
    "An SB3 policy in a rollout": """
        for observations, actions in zip(steps.observations, steps.actions):
            assert (actions == model.predict(observations, deterministic=True)[0]).all()
    """,
    "Several ranks on one node": """
        if rank == 0:
            import subprocess, sys
            second = {**os.environ, "RANK": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
            subprocess.run([sys.executable, __file__], env=second, check=True)
            its_workers, its_observations = np.load("workers.npy"), np.load("observations.npy")
            assert its_workers < envs.num_workers or envs.num_workers in (1, num_envs)
            assert not set(its_observations.flat) & set(observations.flat)
        else:
            np.save("workers.npy", envs.num_workers)
            np.save("observations.npy", observations)
    """,
    "A JAX policy with its keys in ``memory``": """
        keys = jax.random.split(jax.random.PRNGKey(0), 8)
        for observations, actions in zip(two.observations, two.actions):
            expected, keys = act(observations, keys)
            assert (actions == expected).all()
        assert (two.memory == keys).all()
        assert (two.actions != (two.observations[:-1, :, 2] > 0)).any()
    """,
    "Several Atari games in one batch": """
        assert steps.infos[-1]["action_mask"].sum(1).tolist() == [4, 6, 18]
        assert [len(set(column)) for column in steps.actions.T] == [4, 6, 18]
    """,
    "Self-play in a turn-based game": """
        # One player of each game moves in each step but a reset, and no move is illegal.
        assert (has_moved.reshape(100, 4, 2).sum(2) == ~steps.starts[1:, ::2]).all()
        masks = steps.observations["action_mask"][:-1]
        assert np.take_along_axis(masks, steps.actions[..., None], 2)[has_moved].all()
        assert has_moved[steps.rewards > 0].all() and not has_moved[steps.rewards < 0].any()
        assert set(first.flat) == {-1, 0, 1}
    """,
    "TorchRL": """
        theirs = GymWrapper(gymnasium.vector.SyncVectorEnv(env_fns, autoreset_mode="SameStep"))
        theirs.set_seed(0)
        actions = iter(steps["action"].unbind(1))
        expected = theirs.rollout(100, lambda observation: next(actions), break_when_any_done=False)
        for key in ("observation", ("next", "observation"), ("next", "reward"), ("next", "done")):
            assert (steps[key] == expected[key]).all(), key
    """,
}
CHECKS = {title: textwrap.indent(textwrap.dedent(code), " " * 8) for title, code in _CHECKS.items()}
