"""All that only states of formats 1 to 3 need. Every later release must still open them whole.

Format 1 is compressed with zlib, has no `arrays`, names code by other keys, and keeps each env's
capture and progress together. Formats 1 and 2 hold nothing from outside the envs. Format 3 holds
what they shared or had changed as *entries*, each with the paths that led to it when the envs had
just been built. Its digests are of no use today, so only the spec is compared.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import pickle
import types
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv._checkpoint import specs
from vecenv._checkpoint.capture import Loading, Unpacker, fields
from vecenv._checkpoint.capture.fields import ABSENT, Variables
from vecenv._checkpoint.capture.pickling import FUNCTION_FIELDS
from vecenv._checkpoint.outside.process import Process, shown
from vecenv._checkpoint.refusals import Difference, Lacking, Reason
from vecenv._reach import objects
from vecenv._reach.inventory import digest, is_connection
from vecenv._reach.objects import Contents, Path, name_path

Entry = dict[str, Any]

# Format 1


def decode_format_1(body: Any) -> Any:
    return pickle.loads(zlib.decompress(body))


def open_format_1(state: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Each env's capture, and the progress."""
    members = state["members"]
    progress = [{key: item for key, item in each.items() if key != "env"} for each in members]
    return [each["env"] for each in members], {**state, "members": progress}


def starts_in_format_1(output: Any, row: int) -> bool:
    """It shows a new episode only where that began in the step of an ending."""
    has_ended = output.buffers.terminated[row] or output.buffers.truncated[row]
    return bool(output.keeps_endings and has_ended)


class UnpackerOfFormat1(Unpacker):
    @functools.cached_property
    def _known(self) -> dict[Any, Any]:
        return {}

    def _resolve(self, key: Any) -> Any:
        match key:
            case "field", path, name, (shape, dtype, offset, strides):
                return np.ndarray(shape, dtype, getattr(self._anchor(path), name), offset, strides)
            case "definition", name, pickled:
                if name not in self._known:
                    self._known[name] = self._by_name(name) or pickle.loads(pickled)
                return self._known[name]
            case "closure", copy:
                if copy not in self._known:
                    self._known[copy] = self._in_targets_script(copy)
                return self._known[copy]
        return super()._resolve(key)

    def _by_name(self, name: str) -> Any:
        namesakes = self._finder.named(name.rpartition(".")[2])
        return next((each for each in namesakes if each.__qualname__ == name), None)

    def _in_targets_script(self, copy: Any) -> Any:
        live = getattr(self._by_name(copy.__qualname__), "__globals__", {})
        if not live or any(n not in live for n in copy.__globals__ if not n.startswith("__")):
            return copy
        function = types.FunctionType(copy.__code__, live, None, None, copy.__closure__)
        for name in (*FUNCTION_FIELDS, "__dict__"):
            setattr(function, name, getattr(copy, name))
        return function


# The spec in format 3


def differences_in_spec(env: Any, state: dict[str, Any], loading: Loading) -> list[Difference]:
    stored = state.get("spec") or {}
    saved = {name.removeprefix("keyword ").strip("`"): text for name, text in stored.items()}
    keywords = specs.keywords_of(env, with_wrappers=False)
    if not (saved and keywords):
        return []
    saved[specs.TIME_LIMIT] = saved.pop("time limit")
    differences = []
    for name in saved | keywords:
        value, text = keywords.get(name, ABSENT), saved.get(name, shown(ABSENT))
        is_excluded = specs.is_excluded(name, value, loading.exclusions)
        if not (is_excluded or _has_summary(name, value, text)):
            differences.append(Difference(name, text, shown(value)))
    return differences


def _has_summary(name: str, value: Any, text: str) -> bool:
    if value is ABSENT:
        return False
    if name == specs.TIME_LIMIT:
        return repr(value) == text
    if objects.is_value(value):
        return _old_digest(value) == text
    known = _old_digest(value) or text[-8:]
    return text == f"a {type(value).__name__} {known[:8]}"


def _old_digest(value: Any, depth: int = 8) -> str | None:
    """As format 3 has it, for values and for lists, tuples and dicts of those. Otherwise None."""
    if objects.is_value(value):
        is_member = isinstance(value, enum.Enum)
        return f"{type(value).__name__}.{value.name}" if is_member else repr(value)
    if type(value) not in (list, tuple, dict) or not depth:
        return None
    contents, items = objects.contents_of(value) or Contents(), []
    for step, part in objects.parts(value, contents):
        if (inner := _old_digest(part, depth - 1)) is None:
            return None
        items.append(f"{step}{inner}")
    own = type(value).__name__, len(contents.items)
    return hashlib.blake2b(repr((own, items)).encode(), digest_size=12).hexdigest()


# The entries of format 3


class EntryLoader:
    """As `OutsideLoader`. `states` are by the target's env."""

    def __init__(
        self,
        source: dict[str, Any],
        process: Process,
        states: Mapping[int, dict[str, Any]],
        loading: Loading,
    ) -> None:
        self.differences: list[Difference] = []
        self._source, self._process, self._states, self._loading = source, process, states, loading
        self._changes: list[Callable[[], Any]] = []
        entries: list[Entry] = source["entries"]
        targets = [self._find(number, entry) for number, entry in enumerate(entries)]
        self._objects = list(targets)
        lacks_any = any(target is None for target in targets)
        blanks = self._unpack(source["blanks"]) if lacks_any else []
        for number, (entry, target) in enumerate(zip(entries, targets, strict=True)):
            if "copy" in entry:
                self._objects[number] = self._leaf(entry, target)
            elif target is None and "variables" not in entry:
                self._objects[number] = _made(entry, blanks[number])
        if not (entries and (loading.is_whole or lacks_any)):
            return
        saved = self._unpack(source["packed"])
        for entry, target, own, contents in zip(
            entries, targets, self._objects, saved, strict=True
        ):
            if "variables" in entry:
                self._set_variables(entry, target, contents)
            elif contents is not None and target is None:
                objects.put_back(own, Contents(*contents))
            elif contents is not None:
                self._fill(entry, target, Contents(*contents))

    def has_compared(self, number: int | None) -> bool:
        return False

    def prepare(self) -> None:
        """It has been done, as only the unpickled contents show what differs."""

    def commit(self) -> None:
        for change in self._changes:
            change()

    def resolve(self, key: tuple[Any, ...]) -> Any:
        if key[0] == "shared":
            return self._objects[key[1]]
        for member, state in self._states.items():
            if state["member"] == key[1]:
                return self._process.layers[member].get(key[2])
        return None

    def _unpack(self, packed: Any) -> Any:
        root = self._process.envs[next(iter(self._states))]
        return Unpacker(root, packed, self._loading, outside=self.resolve).load_or_refuse()

    def _find(self, number: int, entry: Entry) -> Any:
        """The target's object, or None."""
        if entry["is_new"] and self._loading.is_whole and "variables" not in entry:
            return None
        target = None
        for member, state in self._states.items():
            if path := state["names"].get(number):
                target = _follow(self._roots_of(member).get(path[0]), path)
                break
        if target is None and (path := entry["path"]):
            target = _follow(self._process.find(("module", path[0]), None), path)
        return target if type(target).__name__ == entry["type"] else None

    def _roots_of(self, member: int) -> dict[str, Any]:
        layers, given = self._process.layers[member].values(), self._process.given_to(member)
        roots = {f"class {cls.__name__}": cls for layer in layers for cls in type(layer).__mro__}
        roots |= {f"given {name}": value for name, value in given.namespace.items()}
        return roots | {"factory": self._process.factories[member]}

    def _leaf(self, entry: Entry, target: Any) -> Any:
        if target is not None and (is_connection(target) or not self._loading.is_whole):
            return target
        if not entry["copy"]:
            raise _lacks(entry)
        copy = self._unpack(entry["copy"])
        if target is None:
            return copy
        if digest(target) == digest(copy) or self._is_excluded(entry["label"], target):
            return target
        if (layout := fields.layout_of(target)) is None or layout != fields.layout_of(copy):
            self._note(entry, entry["label"], copy, target, writes=False)
            return copy
        self._note(entry, entry["label"], copy, target)
        self._changes.append(functools.partial(fields.copy_numbers, target, copy))
        return target

    def _fill(self, entry: Entry, target: Any, saved: Contents) -> None:
        own = objects.contents_of(target) or Contents()
        arrange = set if isinstance(target, set) else list
        if not self._loading.is_whole or self._is_excluded(entry["label"], target):
            return
        if len({digest([each.attributes, arrange(each.items)]) for each in (own, saved)}) > 1:
            self._note(entry, entry["label"], target, target)
            self._changes.append(functools.partial(objects.put_back, target, saved))

    def _set_variables(self, entry: Entry, owner: Any, values: dict[str, Any]) -> None:
        if not self._loading.is_whole:
            return
        for name in entry["variables"]:
            if owner is None:
                raise _lacks(entry)
            path = (*entry["label"], name)
            saved, own = values.get(name, ABSENT), fields.fields_of(owner).get(name, ABSENT)
            if self._is_excluded(path, own):
                continue
            if digest(saved) != digest(own):
                self._note(entry, path, saved, own)
            self._changes.append(functools.partial(fields.set_field, owner, name, saved))

    def _is_excluded(self, path: Path, value: Any) -> bool:
        exclusions = self._loading.exclusions
        return exclusions.covers_label(name_path(path)) or id(value) in exclusions.objects

    def _note(self, entry: Entry, path: Path, saved: Any, own: Any, writes: bool = True) -> None:
        """No setting is compared, but the user's own process is not written to without `force`."""
        is_uneven = entry["changed"] and not (
            entry.get("is_lazy") or self._source["is_split_alike"]
        )
        is_users = writes and not self._loading.is_in_worker
        if (is_uneven or is_users) and not self._loading.force:
            reason = Reason.SPLIT if is_uneven else Reason.SETTING
            how = shown(saved), shown(own), reason, is_users
            self.differences.append(Difference(name_path(path), *how))


def _follow(value: Any, path: Path) -> Any:
    """None if the path leads nowhere. Its first step is the root's name."""
    for step in path[1:]:
        if isinstance(value, (Variables, type)):
            own = fields.fields_of(value)
        else:
            own = dict(objects.parts(value, objects.contents_of(value) or Contents()))
        if type(value) is types.FunctionType and step not in own:
            own = value.__globals__
        value = own.get(step)
    return value


def _made(entry: Entry, form: Any) -> Any:
    if not form:
        raise _lacks(entry)
    kind, detail = form
    if kind is None:
        return types.CellType() if detail == "cell" else np.empty(detail, object)
    return fields.blank(kind, detail)


def _lacks(entry: Entry) -> Lacking:
    return Lacking(
        f"The state is for other envs: they shared the {entry['type']} "
        f"`{name_path(entry['label'])}`, which the target lacks."
    )
