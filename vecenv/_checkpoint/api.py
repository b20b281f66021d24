"""`save_state` and `load_state`. The format of the bytes is in docs/checkpoints.rst."""

from __future__ import annotations

from collections.abc import Coroutine, Iterable
from typing import Any

from vecenv._checkpoint import encoding, old_formats, streams
from vecenv._checkpoint.capture import Change, Exclusions, Loading, Restoration, Saving, capture
from vecenv._checkpoint.capture.exclusions import checked_names
from vecenv._checkpoint.pool import Checkpoints
from vecenv._engine import awaited
from vecenv._interrupts import pass_on_interrupt
from vecenv._wording import not_a
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._select import Selected

_NAME = "the vector env"


def save_state(envs: Any, *, exact: bool = True, exclude: Iterable[str] = ()) -> bytes:
    """Return the state of a vector env and its wrappers, for `load_state`.

    That includes their random streams, and what they use from outside: what their factories hold,
    and the variables that their code names. The envs are not disturbed.

    Args:
        envs: A lock-step vector env of ours, with or without wrappers. Or `envs.select(ids)`, to
            save only those envs, without the vector wrappers.
        exact: If False, an env that cannot be saved keeps only its random generator. After a load
            it is reset, and its next step reports a truncation.
        exclude: Names of what to leave out, such as a data set or a lock, so that a target keeps
            its own. Each is the end of a dotted path, as "writer" or "args.seed" is. A load
            remembers them.

    Raises:
        ValueError: An env could not be resumed exactly. The message names the env and the
            attribute, and the ways on. Or a name in `exclude` matches nothing.
    """
    exclusions = _exclusions(checked_names(exclude))
    saving = Saving(exact, exclusions=exclusions)
    if isinstance(envs, Selected):
        state = {"selection": Checkpoints(envs._pool.core).save_state(saving, envs._chosen)}
    else:
        _require_ours(envs, "save_state")
        state = _run(capture(envs, _NAME, saving, _resolve, may_truncate=False))
    exclusions.require_all_matched(exclusions.names)
    return encoding.encode(state | {"exclude": exclusions.names})


def load_state(
    envs: Any, state: bytes, *, force: bool = False, exclude: Iterable[str] = ()
) -> None:
    """Put a saved state into `envs`. From here on, results are those of the run that was saved.

    Args:
        envs: A vector env built from the same factories, with the same wrappers and autoreset
            mode, on any backend. Or `envs.select(ids)`, to load only those envs, in that order.
            The state of one env loads into a selection of any size.
        state: What `save_state` returned. It is a pickle, so load only what you trust.
        force: Let the saved values win where a load would be refused: over the settings that
            `envs` were built with, and over objects of your own process that they use.
        exclude: Names of what `envs` are to keep, whatever the state has. Each is the end of a
            dotted path, as "args" or "args.total_steps" is.

    Raises:
        ValueError: The state is damaged, from a later release or for other envs; or the target
            differs from the saved run, and the message names each difference; or a name in
            `exclude` matches nothing. Nothing has changed. After any other error in the middle of
            a load, the envs need a `reset`.
    """
    if not isinstance(envs, Selected):
        _require_ours(envs, "load_state")
    names = checked_names(exclude)
    version, saved = encoding.decode(state)
    exclusions = _exclusions(dict.fromkeys([*names, *saved.get("exclude", ())]))
    unpacker = old_formats.UnpackerOfFormat1 if version == 1 else None
    change = _prepare(envs, saved, Loading(bool(force), exclusions, names, unpacker))
    try:
        exclusions.require_all_matched(names)
    except ValueError:
        change.cancel()
        raise
    change.commit()


def _exclusions(names: Iterable[str]) -> Exclusions:
    exclusions = Exclusions(names)
    exclusions.matched.update(streams.NAMES.values())  # Those are there in every program.
    return exclusions


def _prepare(envs: Any, saved: dict[str, Any], loading: Loading) -> Change:
    if isinstance(envs, Selected):
        return Checkpoints(envs._pool.core).prepare_load(_of_the_envs(saved), loading, envs._chosen)
    if "selection" not in saved:
        restoration = Restoration(envs, _NAME, saved, loading)
        return Change(lambda: _run(restoration.apply(_resolve)), restoration.cancel)
    if isinstance(envs, PoolVectorEnv):
        return Checkpoints(envs._pool.core).prepare_load(saved["selection"], loading)
    raise ValueError(
        "The state is for other envs: it is of a selection, and so lacks the state of "
        f"{type(envs).__name__}. Load it into `envs.unwrapped.select(ids)`."
    )


def _of_the_envs(saved: dict[str, Any]) -> Any:
    """Leaves out the vector wrappers, if the state is of a whole vector env."""
    pools = (state for path, state in saved.get("natives", {}).items() if path[-1] == "_pool")
    return saved.get("selection") or next(pools)


async def _resolve(value: Any) -> Any:
    return awaited(value)


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """With `_resolve` it never suspends, and so needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    except Exception as error:
        pass_on_interrupt(error)
        raise


def _require_ours(envs: Any, function: str) -> None:
    core = envs
    while not hasattr(type(core), "_state_name"):
        attributes = getattr(core, "__dict__", {})
        if (core := attributes.get("venv", attributes.get("env"))) is None:
            raise TypeError(
                f"`{function}` needs one of vecenv's lock-step vector envs, with or without "
                f"wrappers, {not_a(envs)}"
            )
