"""The part of the caller of workers, whose own objects the envs cannot have changed."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from vecenv._checkpoint.capture import Exclusions, Saving, Uncapturable, fields, pack
from vecenv._checkpoint.outside.comparison import Comparison, agrees
from vecenv._checkpoint.outside.process import Process
from vecenv._interrupts import pass_on_interrupt

Source = dict[str, Any]
"""What was saved of one process's outside."""


def compare(source: Source, caller: Process, exclusions: Exclusions) -> Comparison:
    return Comparison(source, caller, {m: m for m in source["members"]}, exclusions)


def find_own_nodes(source: Source, caller: Process, exclusions: Exclusions) -> set[int]:
    """At a save: those in fields that differ here. It notes in the source which fields they are."""
    comparison = compare(source, caller, exclusions)
    source["at_save"] = disagreements = comparison.disagreements()
    own = set()
    for number, node in enumerate(source["nodes"]):
        for step, part in node.get("fields", {}).items():
            if part is not None and not (
                step in node["ignored"] or agrees(disagreements, number, step)
            ):
                own.add(part)
    labels = {field.label for pair in comparison.pairs for field in pair.fields if field.differs}
    source["own_labels"] = labels | {source["nodes"][number]["label"] for number in own}
    return own


def find_personal_nodes(source: Source, caller: Process, num_envs: int) -> set[int]:
    """For a selection: the nodes that its factories do not have in common with another env's.

    A branch must get the saved one of those, such as one env's own prices, and not keep its own.
    """
    members = source["members"]
    own = Comparison(source, caller, {m: m for m in members}, Exclusions())
    neighbours = Comparison(source, caller, {m: (m + 1) % num_envs for m in members}, Exclusions())
    values = {pair.number: pair.value for pair in own.pairs}
    compared, shared = set(), set()
    for pair in neighbours.pairs:
        if pair.number in values:
            compared.add(pair.number)
            if _is_same(pair.value, values[pair.number]):
                shared.add(pair.number)
    return compared - shared


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.__array_interface__ == other.__array_interface__  # Two views of one place.
    return one is other


def require_capturable(source: Source, own: set[int]) -> None:
    if not source["must_be_exact"]:
        return
    problems = {}
    for number, node in enumerate(source["nodes"]):
        if problem := node.get("problem") or (number in own and node.get("error")):
            problems[node["label"]] = problem
    if problems:
        listed = "; ".join(f"`{name}` ({problem})" for name, problem in problems.items())
        raise Uncapturable(
            f"The state cannot be saved, because the envs use {listed}. If no result depends on "
            f"that, pass `exclude={json.dumps(list(problems))}`. Otherwise keep it in the env, and "
            "give that the methods `state_dict()` and `load_state_dict(state)`."
        )


def lend_copy(source: Source, number: int, caller: Process) -> bool:
    """At a load: give a large setting, which a worker has changed, a copy of the caller's."""
    node = source["nodes"][number]
    if "copy" in node or node.get("members"):
        return False
    for pair in compare(source, caller, Exclusions()).pairs:
        if pair.number == number and pair.is_equal:
            try:
                if form := fields.form_of_blank(pair.value):
                    node["blank"] = pack(form, Saving(exact=True))
                node["copy"] = pack(
                    (fields.payload_of(pair.value, bool(form)), {}), Saving(exact=True)
                )
            except Exception as error:
                pass_on_interrupt(error)
                return False
            node["layout"] = fields.layout_of(pair.value)
            return True
    return False
