"""The pool's part of a checkpoint, in plain containers: the format is in docs/checkpoints.rst."""

from __future__ import annotations

import re
from typing import Any

import cloudpickle

from vecenv._capture import intern_again
from vecenv._data.buffers import Buffers
from vecenv._data.values import snapshot
from vecenv._engine.messages import Memo, Plan
from vecenv._engine.pool.recovery import Recovery
from vecenv._interrupts import pass_on_interrupt

_MEMO_FIELDS = {
    "seed": "seed",
    "once": "next_autoreset",
    "standing": "autoreset_options",
    "rebuilds": "rebuilds",
}


def pack(plan: Plan, buffers: Buffers, recovery: Recovery, members: list[Any]) -> dict[str, Any]:
    blobs: dict[bytes, bytes] = {}
    for env in (member["env"] for member in members if member["env"]):
        intern_again(env, blobs)
    memos = [recovery.memos[member] for member in range(len(members))]
    return {
        "traits": _traits(plan),
        "members": members,
        "memos": [
            {key: snapshot(getattr(memo, name)) for key, name in _MEMO_FIELDS.items()}
            | {"options": snapshot(memo.options) if _pickles(memo.options) else None}
            | {"settings": {key: item for key, item in memo.settings.items() if _pickles(item)}}
            for memo in memos
        ],
        "rows": buffers.export(slice(None), arrays=True),
    }


def unpack(plan: Plan, state: dict[str, Any]) -> tuple[Buffers, list[Memo]]:
    for name, ours in _traits(plan).items():
        if state["traits"][name] != ours:
            raise ValueError(
                f"The state is for other envs: its {name} is {state['traits'][name]}, not {ours}."
            )
    buffers = plan.buffers(plan.row_starts[-1], None)
    buffers.absorb(slice(None), state["rows"])
    return buffers, [
        Memo(**{_MEMO_FIELDS.get(k, k): v for k, v in snapshot(memo).items()})
        for memo in state["memos"]
    ]


def _traits(plan: Plan) -> dict[str, Any]:
    starts = plan.row_starts
    traits: dict[str, Any] = {
        "number of envs": starts[-1],
        "split into games or inner envs": None if starts[-1] == len(starts) - 1 else list(starts),
        "autoreset mode": plan.autoreset_mode and plan.autoreset_mode.value,
        "reward shape": plan.reward_shape,
    }
    for name, layout in (("observation space", plan.observations), ("action space", plan.actions)):
        traits[name] = [(leaf.path, _outline(leaf.space)) for leaf in layout.leaves]
    return traits


def _outline(space: Any) -> str:
    """What tells spaces apart, and is the same in every process and under any print options."""
    counts = [getattr(space, name) for name in ("n", "nvec") if hasattr(space, name)]
    text = f"{type(space).__name__} {space.shape} {space.dtype} {' '.join(map(str, counts))}"
    return re.sub(r"\s+", " ", text).strip()


def _pickles(value: Any) -> bool:
    """If not, an env that has kept the value has been refused already, or speaks for itself."""
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        pass_on_interrupt(error)
        return False
    return True
