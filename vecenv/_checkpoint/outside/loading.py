"""Loading what the envs use from outside. `__init__.py` explains nodes, records and leaves.

Each saved node becomes one of three things: the target's object as it is, that object filled with
the saved contents, or a new object. The constructor matches nodes with objects and lists the
differences that refuse the load. Then `prepare` unpickles, and `commit` writes.
"""

from __future__ import annotations

import enum
import functools
import inspect
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import Space, registry

from vecenv import _generators as generators
from vecenv._checkpoint.capture import Exclusions, fields, layers
from vecenv._checkpoint.capture.fields import ABSENT
from vecenv._checkpoint.capture.in_place import Loading
from vecenv._checkpoint.capture.pickling import Unpacker
from vecenv._checkpoint.outside import process as live
from vecenv._checkpoint.outside.comparison import Comparison, Field, Pair, agrees
from vecenv._checkpoint.outside.literals import edited_literals
from vecenv._checkpoint.outside.process import Process
from vecenv._checkpoint.refusals import Difference, Lacking, Reason
from vecenv._reach import objects
from vecenv._reach.inventory import held_by
from vecenv._reach.objects import Contents


class OutsideLoader:
    """Loads what one process saved into some envs of one process of the target.

    `members` gives the target's env for each saved one. Nothing changes before `commit`.
    """

    def __init__(
        self,
        source: dict[str, Any],
        process: Process,
        members: Mapping[int, int],
        loading: Loading,
    ) -> None:
        self.differences: list[Difference] = []
        """The differences for which the load is refused."""
        self._source, self._nodes = source, source["nodes"]
        self._process, self._members, self._loading = process, members, loading
        self._comparison = Comparison(source, process, members, loading.exclusions)
        self._matches: dict[int, Any] = {}
        """The object that each node stands for from now on."""
        self._claims: set[int] = set()
        """The `id` of each of the target's objects that stands for a node, or for a part of one."""
        self._compared = {pair.number for pair in self._comparison.pairs}
        self._kept_leaves: set[int] = set()
        self._copies: dict[int, tuple[Any, dict[int, Any]]] = {}
        self._cells: dict[tuple[int, str], Any] = {}
        self._unfilled: list[int] = []
        self._writes: list[tuple[Pair, Field, bool]] = []
        """The fields that differ, each with whether its object can be filled in place."""
        self._changes: list[Callable[[], Any]] = []
        self._lock = threading.RLock()
        self._match_equal_pairs()
        if loading.is_whole and not all(root.is_equal for root in self._comparison.roots):
            self._claim_constants()
            self._match_the_rest()
        self._link_what_is_left_alone()
        if loading.is_whole:
            self._judge()
            self._judge_literals()

    def has_compared(self, number: int | None) -> bool:
        return number in self._compared

    # Matching. Two nodes must never fill one object. If `current` was `tasks[0]` at the save and is
    # `tasks[1]` now, filling it in place would overwrite `tasks[1]`, so it is assigned instead.

    def _match(self, number: int, value: Any) -> None:
        self._matches.setdefault(number, value)
        self._claims.add(id(value))

    def _match_equal_pairs(self) -> None:
        pairs = [pair for pair in self._comparison.pairs if pair.is_equal and pair.counts]
        for pair in pairs:
            node = self._nodes[pair.number]
            if "digest" in node and pair.number not in self._kept_leaves:
                self._kept_leaves.add(pair.number)
                self._matches[pair.number] = pair.value
                inventory = self._process.inventory(pair.value)
                if inventory.digest == node["digest"]:
                    for place, member in node.get("members", {}).items():
                        self._match(member, inventory.objects[place])
                    self._claims.update(inventory.numbers)
        for pair in pairs:
            self._match(pair.number, pair.value)

    def _claim_constants(self) -> None:
        """A variable may refer to one of these, which no node stands for. They are never filled."""
        self._claims.update(map(id, registry.values()))
        for pair in self._comparison.pairs:
            # A cached function with no parameters gives one shared object, which may be filled.
            if type(pair.value) is objects.CACHED and inspect.signature(pair.value).parameters:
                self._claims.update(map(id, live.held_by_cache(pair.value)))
            elif isinstance(pair.value, enum.EnumMeta):
                members: list[Any] = list(pair.value)
                self._claims.update(map(id, held_by([member.value for member in members])))

    def _is_free_for(self, pair: Pair) -> bool:
        if pair.number in self._matches:
            return self._matches[pair.number] is pair.value
        return id(pair.value) not in self._claims

    def _match_the_rest(self) -> None:
        pending: list[tuple[Pair, Any]] = [(pair, None) for pair in self._comparison.roots]
        seen = set()
        for pair, origin in pending:
            if pair in seen or pair.is_equal:
                continue
            seen.add(pair)
            self._match(pair.number, pair.value)
            for field in pair.fields:
                if not field.differs:
                    continue
                inner = field.pair
                is_free = inner is not None and (field.is_code or self._is_free_for(inner))
                if inner and is_free and self._would_change_hash(inner):
                    is_free = False
                if inner and is_free and "fields" in self._nodes[inner.number]:
                    self._match(inner.number, inner.value)
                    pending.append((inner, (pair, field)))
                elif inner and is_free and self._can_fill(inner):
                    self._match(inner.number, inner.value)
                    self._writes.append((pair, field, True))
                elif fields.can_set_fields(pair.value):
                    self._writes.append((pair, field, False))
                elif origin and not origin[1].is_code:  # A method is replaced as a whole.
                    self._matches.pop(pair.number, None)
                    self._writes.append((origin[0], origin[1], False))

    def _would_change_hash(self, pair: Pair) -> bool:
        """A frozen dataclass may be in a set or a key, so it is replaced and not filled."""
        node = self._nodes[pair.number]
        can_be_made = "blank" in node and node.get("is_whole")
        differing = [field.value for field in pair.fields if field.differs and not field.is_code]
        is_key = _hashes_by_value(pair.value) and any(map(_hashes_by_value, differing))
        return bool(can_be_made and is_key)

    def _can_fill(self, pair: Pair) -> bool:
        node, value = self._nodes[pair.number], pair.value
        if "copy" not in node:
            return True
        # A window may have moved along a data set, and filling it would overwrite that data.
        if node.get("is_view") or fields.place_of_view(value) not in (None, node.get("place")):
            return False
        if "blank" in node:
            return fields.form_of_blank(value) is not None
        return node.get("layout") is not None and node["layout"] == fields.layout_of(value)

    def _link_what_is_left_alone(self) -> None:
        """Keep the target's own for what stays or is excluded, and in a selection what differs."""
        is_whole = self._loading.is_whole
        personal = self._source.get("personal", ())
        has_moved = any(saved != own for saved, own in self._members.items())
        for pair in self._comparison.pairs:
            is_alone = not pair.counts or not is_whole
            is_its_own = has_moved and pair.number in personal
            if is_alone and not is_its_own and self._is_free_for(pair):
                self._match(pair.number, pair.value)
                self._kept_leaves.add(pair.number)
            for field in pair.fields:
                if field.number is None or field.pair or field.is_code:
                    continue
                node, value = self._nodes[field.number], field.value
                if field.is_excluded or node.get("is_excluded"):
                    self._matches.setdefault(field.number, None if value is ABSENT else value)
                elif not (field.differs or value is ABSENT or objects.is_value(value)):
                    self._matches.setdefault(field.number, value)

    # The rule

    def _judge(self) -> None:
        for pair, field, _ in self._writes:
            node = {} if field.number is None else self._nodes[field.number]
            reason, advice = self._reason_against(pair, field), ""
            if _lacks_copy(node) and reason is not Reason.SETTING:
                reason = Reason.NO_COPY
            elif self._loading.force or not reason:
                continue
            elif _lacks_copy(node):
                advice = f"The state has no copy of `{field.label}`, so even `force` leaves it."
            else:
                advice = self._advice_on_copies(field.label, field.value)
            overwrites = not (self._process.is_worker or _lacks_copy(node))
            saved, now = node.get("shown", live.shown(ABSENT)), live.shown(field.value)
            place = self._source["number"], field.number
            difference = Difference(field.label, saved, now, reason, overwrites, place, advice)
            self.differences.append(difference)

    def _judge_literals(self) -> None:
        stored, exclusions = self._source["literals"], self._loading.exclusions
        for label, saved, now in edited_literals(
            stored, self._comparison, self._process, exclusions
        ):
            if not self._loading.force:
                advice = self._advice_on_copies(label, now, name=label.rpartition(".")[2])
                self.differences.append(Difference(label, saved, live.shown(now), advice=advice))

    def _advice_on_copies(self, label: str, value: Any, name: str | None = None) -> str:
        """Names the first env's attributes with this value, and deeper fields of this `name`."""
        member = next(iter(self._members.values()))
        matches = layers.excluded_in(self._process.envs[member], Exclusions([name] if name else []))
        names = []
        for path, layer in self._process.layers[member].items():
            places = {match.path: match.value for match in matches.get(path, ())}
            # Flags and None would match too many.
            if type(value) in (int, float, str, types.FunctionType):
                places |= {(n,): own for n, own in layers.state_attributes(layer).items()}
            for steps, own in places.items():
                own_label = ".".join([type(layer).__name__, *map(fields.name_of_step, steps)])
                is_equal = type(own) is type(value) and objects.is_value(own) and own == value
                if (is_equal or own is value) and own_label != label:
                    names.append(f"`{own_label}`")
        if not names:
            return ""
        return (
            f"The new value of `{label}` is in {', '.join(names)} too. If that is a copy, "
            "exclude it as well, or it gets its saved value back."
        )

    def _reason_against(self, pair: Pair, field: Field) -> Reason | None:
        """Why this differing field must not get its saved value back, or None if it may."""
        # `at_save` and `at_load` say where the saved worker differs from the caller, then and now.
        # Envs cannot change the caller's objects, so a difference at the save is their own doing.
        source, at_save = self._source, self._source.get("at_save")
        is_own = at_save is not None and not agrees(at_save, pair.number, field.step)
        # Building a vector env seeds the generators of its spaces from the system.
        is_of_space = isinstance(pair.value, Space) and field.step in ("_np_random", "spaces")
        if not self._process.is_worker:
            # A vector env inside a worker is covered by the comparison of the outer one.
            return None if self._loading.is_in_worker or is_of_space else Reason.SETTING
        if is_of_space and field.number is not None and "is_undrawn" in self._nodes[field.number]:
            return None
        if is_own or field.label in source["own_elsewhere"]:
            return None if source["is_split_alike"] else Reason.SPLIT
        if is_of_space or agrees(source["at_load"], pair.number, field.step):
            return None
        # An unseeded generator differs in every run, even where the envs have not drawn yet.
        is_generator = generators.is_generator(field.value) and at_save is not None
        return None if is_generator else Reason.SETTING

    def prepare(self) -> None:
        """Unpickles all that `commit` will write. For a load that is not refused."""
        filled, assigned = {}, []
        for pair, field, is_in_place in self._writes:
            if field.number is not None and _lacks_copy(self._nodes[field.number]):
                self._matches[field.number] = field.value
                self._kept_leaves.add(field.number)
            elif field.number is not None and is_in_place:
                filled[field.number] = field.value
            else:
                assigned.append((pair.value, field))
        for number in self._kept_leaves_with_renewed_parts():
            self._kept_leaves.discard(number)
            filled[number] = self._matches[number]
        # A reference within a Hydra config may be right again once the other values are.
        assigned.sort(key=lambda each: fields.is_interpolation(each[0], each[1].live_step))
        for holder, field in assigned:
            value = ABSENT if field.number is None else self._object_for(field.number)
            self._changes.append(
                functools.partial(fields.set_field, holder, field.live_step, value)
            )
        for number in filled:
            self._changes.append(functools.partial(self._fill, number, filled[number]))
            self._copy_of(number)
        if self._loading.is_whole and (self._loading.force or self._loading.is_in_worker):
            for pair in self._comparison.pairs:
                order = self._nodes[pair.number].get("order")
                is_matched = pair.number in self._matches and self._is_free_for(pair)
                if order and pair.counts and is_matched:
                    self._changes.append(functools.partial(_put_in_order, pair.value, order))
        self._fill_new_objects()

    def _kept_leaves_with_renewed_parts(self) -> list[int]:
        """Equal leaves that share objects with a changed one. Filling them keeps those shared."""
        renewed = {field.number for _, field, _ in self._writes} - self._kept_leaves
        found = []
        for number in sorted(self._kept_leaves):
            node = self._nodes[number]
            can_be_filled = "blank" in node and "copy" in node
            if can_be_filled and not renewed.isdisjoint(node.get("borrows", ())):
                found.append(number)
        return found

    def commit(self) -> None:
        for change in self._changes:
            change()

    # Objects

    def resolve(self, key: tuple[Any, ...]) -> Any:
        """For the keys that `OutsideSaver.key_for` gave."""
        with self._lock:  # The thread class unpacks its envs at the same time.
            found = self._resolve(key)
            self._fill_new_objects()
        return found

    def _resolve(self, key: tuple[Any, ...]) -> Any:
        match key:
            case "outside" | "data set", number, None:
                return self._object_for(number)
            case "outside" | "data set", number, place:
                return self._inside(number, place)
            case "cell", number, name:
                return self._cell(number, name)
            case "layer of", member, path if member in self._members:
                return self._process.layers[self._members[member]].get(path)
        return None

    def _inside(self, number: int, place: int) -> Any:
        if number in self._kept_leaves:
            own = self._process.inventory(self._matches[number]).objects
            kind = self._nodes[number].get("types", {}).get(place)
            if place < len(own) and type(own[place]).__name__ == kind:
                return own[place]
        return self._copy_of(number)[1][place]

    def _cell(self, number: int, name: str) -> Any:
        function = self._matches.get(number)
        if type(function) is types.FunctionType and name in fields.cells_of(function):
            return fields.cells_of(function)[name]
        if (number, name) not in self._cells:
            cell = self._cells[number, name] = types.CellType()
            if (part := self._nodes[number]["fields"][name]) is not None:
                cell.cell_contents = self._object_for(part)
        return self._cells[number, name]

    def _object_for(self, number: int) -> Any:
        node = self._nodes[number]
        if number in self._matches:
            return self._matches[number]
        if "value" in node:
            return node["value"]
        if "layer" in node:
            return self._resolve(("layer of", *node["layer"]))
        if "blank" in node and ("fields" in node or "copy" in node):
            # It is filled later, because what it holds may lead back to it.
            self._matches[number] = fields.blank(*self._unpack(node["blank"]))
            self._unfilled.append(number)
        else:
            self._matches[number] = self._copy_of(number)[0]
        return self._matches[number]

    def _fill_new_objects(self) -> None:
        while self._unfilled:
            number = self._unfilled.pop()
            made, node = self._matches[number], self._nodes[number]
            if "fields" not in node:
                self._fill(number, made)
            for step, part in node.get("fields", {}).items():
                if part is not None:
                    fields.set_field(made, step, self._object_for(part))

    def _fill(self, number: int, target: Any) -> None:
        saved = self._copy_of(number)[0]
        if "blank" in self._nodes[number]:
            objects.put_back(target, Contents(*saved))
        else:
            fields.copy_numbers(target, saved)

    def _copy_of(self, number: int) -> tuple[Any, dict[int, Any]]:
        if number not in self._copies:
            node = self._nodes[number]
            if "copy" not in node:
                raise Lacking(
                    f"The saved envs hold `{node['label']}`, {node['shown']} which the target "
                    "lacks, and of which the state has no copy. Give the target one, or pass "
                    f"`exclude=[{node['label']!r}]`."
                )
            self._copies[number] = self._unpack(node["copy"])
        return self._copies[number]

    def _unpack(self, packed: Any) -> Any:
        root = self._process.envs[next(iter(self._members.values()))]
        return Unpacker(root, packed, self._loading, outside=self._resolve).load_or_refuse()


def _hashes_by_value(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__hash__ not in (None, object.__hash__)


def _lacks_copy(node: dict[str, Any]) -> bool:
    is_stored = "value" in node or "layer" in node or "copy" in node
    can_be_made = is_stored or ("blank" in node and "fields" in node)
    return bool(node) and not can_be_made


def _put_in_order(mapping: dict[str, Any], order: list[str]) -> None:
    if objects.keys_of(mapping) != order:
        for key in order:
            if dict.__contains__(mapping, key):
                value = dict.__getitem__(mapping, key)
                fields.set_field(mapping, (key,), ABSENT)
                fields.set_field(mapping, (key,), value)
