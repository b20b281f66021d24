"""Comparing saved nodes with a process's live objects. It changes and unpickles nothing."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from vecenv._checkpoint.capture.exclusions import Exclusions
from vecenv._checkpoint.capture.fields import ABSENT, Step, fields_of
from vecenv._checkpoint.outside import process as live
from vecenv._checkpoint.outside.process import Node, Process
from vecenv._checkpoint.outside.survey import label_of
from vecenv._reach import objects

Disagreements = dict[int, set[Step]]
"""For each record that has a counterpart, the steps at which that differs."""


class Pair:
    """A node, and the live object that stands in its place."""

    def __init__(self, number: int, value: Any, label: str) -> None:
        self.number, self.value, self.label = number, value, label
        self.fields: list[Field] = []
        self.holders: list[tuple[Pair, Field]] = []
        self.is_equal = True
        self.counts = False
        """False if only excluded fields lead to it."""


class Field:
    """One step from a pair, on both sides. `number` is None if the saved object lacked it."""

    def __init__(self, step: Step, live_step: Step, label: str, number: int | None, value: Any):
        self.step, self.live_step, self.label = step, live_step, label
        self.number, self.value = number, value
        self.pair: Pair | None = None
        """If the two values are of one type."""
        self.is_code = self.is_excluded = self.differs = False


class Comparison:
    """`members` gives, for the number of each saved env, that of the env here which takes it."""

    def __init__(
        self,
        source: dict[str, Any],
        process: Process,
        members: Mapping[int, int],
        exclusions: Exclusions,
    ) -> None:
        self.nodes: list[Node] = source["nodes"]
        self.roots: list[Pair] = []
        self.pairs: list[Pair] = []
        self._process, self._exclusions = process, exclusions
        self._known: dict[tuple[int, int], Pair] = {}
        self._kinds_of_roots: dict[Pair, str] = {}
        for root, name, number in source["roots"]:
            member = members.get(root[1]) if type(root[1]) is int else None
            value = process.find(root, member)
            if value is not ABSENT and "fields" in self.nodes[number]:
                exclusions.note(None, name, value)
                if pair := self._root_pair(root[0], number, value, name):
                    self._kinds_of_roots[pair] = root[0]
                    if not exclusions.covers(None, name, value):
                        self.roots.append(pair)
        for pair in self.pairs:  # It grows meanwhile.
            if "fields" in self.nodes[pair.number]:
                self._open(pair)
        is_branch = any(saved != own for saved, own in members.items())
        self._has_same_envs = not is_branch and list(process.envs) == source["members"]
        self._mislinked = self._find_mislinked() if source["is_whole"] and not is_branch else set()
        self._judge()

    def _root_pair(self, kind: str, number: int, value: Any, name: str) -> Pair | None:
        saved_type, live_type = self.nodes[number]["type"], live.type_of(value)
        are_functions = all(
            each.startswith(("function", "partial", "method")) for each in (saved_type, live_type)
        )
        if saved_type == live_type or (kind == "factory" and are_functions):
            return self._pair(number, value, name)
        return None

    def _pair(self, number: int, value: Any, label: str) -> Pair:
        if (key := (number, id(value))) not in self._known:
            self._known[key] = Pair(number, value, label)
            self.pairs.append(self._known[key])
        return self._known[key]

    def _open(self, pair: Pair) -> None:
        node, holder = self.nodes[pair.number], pair.value
        live_fields = fields_of(holder)
        for step, number in node["code"].items():
            value = self._process.field_at(holder, live_fields, step)
            field = self._add_field(pair, step, step, number, value)
            field.is_code = True
        for step in node["ignored"] - node["fields"].keys():
            self._exclusions.note(holder, step, live_fields.get(step, ABSENT))
        for step, live_step in self._steps(pair, live_fields):
            value = live_fields.get(live_step, ABSENT)
            field = self._add_field(pair, step, live_step, node["fields"].get(step), value)
            field.is_excluded = step in node["ignored"]

    def _steps(self, pair: Pair, live_fields: dict[Step, Any]) -> Iterable[tuple[Step, Step]]:
        """Each saved step, with the live one that it is compared with."""
        node, kind = self.nodes[pair.number], self._kinds_of_roots.get(pair)
        if kind == "given":  # A target need not have had the same `set_attr`.
            return [(step, step) for step in node["fields"] if step in live_fields]
        saved = list(node["fields"])
        if not node["is_whole"]:
            return zip(saved, saved, strict=True)
        own = [
            step
            for step, value in live_fields.items()
            if not live.is_definition(pair.value, step, value)
        ]
        known = node["fields"].keys() | node["ignored"] | node["code"].keys()
        extra = [step for step in own if step not in known]
        if kind == "factory" and "positions" in node:
            is_renamed = bool(extra) and len(own) == len(node["positions"])
            if is_renamed or not self._is_same_function(pair):
                return self._by_position(pair, own)
        return [(step, step) for step in (*saved, *extra)]

    def _is_same_function(self, pair: Pair) -> bool:
        callee = live.type_of(live.callee_of(pair.value))
        return bool(self.nodes[pair.number]["callee"] == callee)

    def _by_position(self, pair: Pair, own: list[Step]) -> list[tuple[Step, Step]]:
        """For a factory that is written another way. If it has other values, none is compared."""
        node = self.nodes[pair.number]
        saved, is_alike = node["positions"], len(node["positions"]) == len(own)
        if set(saved) == set(own):
            own = saved
        elif type(pair.value) is functools.partial and node["type"].startswith("partial"):
            # Two keywords of different names mean different things.
            if self._is_same_function(pair):
                return [(step, step) for step in dict.fromkeys([*node["fields"], *own])]
            is_alike = is_alike and not pair.value.keywords
        steps = zip(saved, own, strict=True) if is_alike else ()
        return [(step, live_step) for step, live_step in steps if step in node["fields"]]

    def _add_field(
        self, pair: Pair, step: Step, live_step: Step, number: int | None, value: Any
    ) -> Field:
        label = label_of(pair.label, live_step, value)
        field = Field(step, live_step, label, number, value)
        pair.fields.append(field)
        self._exclusions.note(pair.value, live_step, value)
        if number is not None and value is not ABSENT and not objects.is_value(value):
            node = self.nodes[number]
            is_other_lambda = "lambda" in node and node["lambda"] != live.code_of_lambda(value)
            if node["type"] == live.type_of(value) and not (node.get("stays") or is_other_lambda):
                is_open = "fields" not in node or not self._process.stays(value)
                field.pair = self._pair(number, value, label) if is_open else None
        if field.pair:
            field.pair.holders.append((pair, field))
        return field

    def _judge(self) -> None:
        """It comes last, because a name may exclude an object that was met under another name."""
        excluded_nodes = self._mark_excluded() if self._exclusions.names else set()
        unequal, pending = [], list(self.roots)
        for pair in pending:  # It grows meanwhile.
            if pair.counts:
                continue
            pair.counts = True
            for field in pair.fields:
                field.is_excluded |= field.number is not None and field.number in excluded_nodes
                if field.pair and not field.is_excluded:
                    pending.append(field.pair)
                if not (field.is_code or field.is_excluded or self._is_equal(field)):
                    field.differs = True
                    unequal.append(pair)
                    if field.pair:
                        field.pair.is_equal = False
        for pair in unequal:  # It grows meanwhile.
            if pair.is_equal:
                pair.is_equal = False
                for holder, field in pair.holders:
                    if holder.counts and not field.is_excluded:
                        field.differs = True
                        unequal.append(holder)

    def _mark_excluded(self) -> set[int | None]:
        """Returns the nodes in the fields that `exclude` names."""
        exclusions, numbers = self._exclusions, set()
        for pair in self.pairs:
            for field in pair.fields:
                is_named = exclusions.covers_label(field.label)
                if is_named or exclusions.covers(pair.value, field.live_step, field.value):
                    field.is_excluded = True
                    numbers.add(field.number)
        return numbers

    def _is_equal(self, field: Field) -> bool:
        """Two records of one type pass here. A difference inside them spreads to their holders."""
        node, value = {} if field.number is None else self.nodes[field.number], field.value
        if field.pair in self._mislinked or self._is_other_env(node, value):
            return False
        if node.get("stays") or (field.pair and "fields" in node):
            return True
        if value is ABSENT:
            return not node
        if self._process.stays(value):
            return True
        if field.pair and not self._process.envs and self._pickles_alike(value, node):
            return True
        if "digest" in node and self._process.inventory(value).digest == node["digest"]:
            return True
        return self._process.cannot_be_pickled(value) and not live.is_running_iterator(value)

    def _find_mislinked(self) -> set[Pair]:
        """After `current = stats["b"]`, the target's `current` may equal that, and be `stats["a"]`.

        Such a pair's object stands for something else too, while its node has an object to itself.
        """
        mutable = [pair for pair in self.pairs if not isinstance(pair.value, tuple | frozenset)]
        uses = collections.Counter(id(pair.value) for pair in mutable)
        settled = {pair.number for pair in mutable if uses[id(pair.value)] == 1}
        found = {pair for pair in mutable if uses[id(pair.value)] > 1 and pair.number in settled}
        # The same, where `stats` is a list, which is compared as a whole.
        by_node = collections.defaultdict[int, list[Pair]](list)
        for pair in mutable:
            by_node[pair.number].append(pair)
        for leaf in self.pairs:
            node = self.nodes[leaf.number]
            inventory = self._process.inventory(leaf.value) if node.get("members") else None
            if inventory and inventory.digest == node.get("digest"):
                for place, member in node["members"].items():
                    for pair in by_node[member]:
                        if inventory.numbers.get(id(pair.value), place) != place:
                            found.add(pair)
        return found

    def _is_other_env(self, node: Node, value: Any) -> bool:
        """For a variable that refers to one of the envs on either side, as `Game.leader` might."""
        place = self._process.places.get(id(value))
        if "layer" not in node:
            return bool(place and "value" in node)
        if place is None:
            return objects.is_value(value)
        # With another split, a variable that each constructor sets refers to another env.
        return self._has_same_envs and place != node["layer"]

    def _pickles_alike(self, value: Any, node: Node) -> bool:
        """A quick proof that a data set is equal. Equal ones may still differ in their pickles."""
        copy = node.get("copy", {})
        is_plain = copy.get("has_sequel") and type(value) in (list, dict)
        return bool(is_plain and self._process.plain_pickle(value) == copy["contents"])

    def disagreements(self) -> Disagreements:
        found: Disagreements = {}
        for pair in self.pairs:
            steps = (portable(field.step) for field in pair.fields if field.differs)
            found.setdefault(pair.number, set()).update(steps)
        return found


def portable(step: Step) -> Step:
    """A dict may have got any object as a key, and that must not travel to another process."""
    return step if type(step) is str or type(step[0]) is str else None


def agrees(disagreements: Disagreements, number: int, step: Step) -> bool:
    return number in disagreements and portable(step) not in disagreements[number]
