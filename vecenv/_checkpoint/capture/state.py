"""One env's saved state: making it, checking that it fits a target, and applying it."""

from __future__ import annotations

import copy
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from vecenv._checkpoint.capture import layers as finding
from vecenv._checkpoint.capture import mujoco
from vecenv._checkpoint.capture.atari import Atari
from vecenv._checkpoint.capture.exclusions import Exclusions, keep_targets_own
from vecenv._checkpoint.capture.fields import Variables, fields_of, name_of_step
from vecenv._checkpoint.capture.in_place import (
    OURS_IN_PLACE,
    Change,
    InPlace,
    Loading,
    Saving,
    TrackedRows,
)
from vecenv._checkpoint.capture.layers import Path
from vecenv._checkpoint.capture.pickling import Packed, Unpacker, pack
from vecenv._engine import Pool, bullet
from vecenv._interrupts import pass_on_interrupt
from vecenv._layers import records_video
from vecenv._reach import objects

Resolve = Callable[[Any], Awaitable[Any]]
"""Gives what a user's `state_dict` or `load_state_dict` returned, awaited if need be."""
_Fault = tuple[Path, tuple[str, ...], BaseException]
"""A layer's path, the names that lead from there to what cannot be captured, and the cause."""

_DEEPEST_CULPRIT = 6
_GENERATOR = ("_np_random", "_np_random_seed", "np_random")


class Uncapturable(ValueError):
    """A refusal to save."""


def _in_place(value: Any) -> InPlace | None:
    kind = type(value)
    if issubclass(kind, Pool):
        from vecenv._checkpoint.pool import Checkpoints

        return Checkpoints(value.core)
    if issubclass(kind, OURS_IN_PLACE):
        return TrackedRows(value)
    if kind.__name__ == "ALEInterface" and kind.__module__.startswith("ale_py"):
        return Atari(value)
    return mujoco.Mujoco(value) if mujoco.is_struct(value) else None


async def capture(
    root: Any, name: str, saving: Saving, resolve: Resolve, may_truncate: bool = True
) -> dict[str, Any]:
    """If `may_truncate` and the save need not be exact, a layer may keep only its generator."""
    layers = finding.find_layers(root)
    anchors = {id(layer): (path, layer) for path, layer in layers.items()}
    contents: dict[Path, dict[str, Any]] = {}
    natives: dict[Path, Any] = {}
    faults: list[_Fault] = []
    if may_truncate and bullet.has_client() and not finding.saves_itself(root):
        innermost = list(layers)[-1]
        problem = "this process has a PyBullet client, whose world is outside the env"
        if not _holds_pool(layers[innermost]):
            faults.append((innermost, (), TypeError(problem)))
    matches = finding.excluded_in(root, saving.exclusions)
    excluded = {
        id(match.value): ((path, match.path), match.value)
        for path, own in matches.items()
        for match in own
        if id(match.value) in saving.exclusions.objects
    }
    for path, layer in layers.items():
        if finding.has_state_dict(layer):
            contents[path] = {"state_dict": await resolve(layer.state_dict())}
            continue
        attributes = finding.state_attributes(layer)
        kept = finding.kept_by_target(layer, matches.get(path, ()))
        changing = {key: value for key, value in attributes.items() if key not in kept}
        contents[path] = {"attributes": changing, "kept": kept}
        faults += _save_natives(path, layer, changing, anchors, natives, saving)

    def try_to_pack(value: Any) -> Packed:
        trial = Saving(exact=True).with_outside(saving.outside)
        return pack(value, trial, anchors, root, excluded)

    packed = None
    try:
        if not (faults and saving.exact):
            packed = pack(contents, saving, anchors, root, excluded)
    except Exception as error:
        pass_on_interrupt(error)
        culprits = [*_culprits(contents, try_to_pack)]
        faults += culprits or [(path, ("__dict__",), error) for path in contents]
    if faults and (saving.exact or not may_truncate):
        path, culprit, cause = faults[0]
        raise _refusal(name, layers[path], culprit, cause, may_truncate) from cause
    if faulty := {path for path, _, _ in faults}:
        for path in faulty:
            attributes = finding.state_attributes(layers[path])
            contents[path] = {
                "generator": {k: attributes[k] for k in _GENERATOR if k in attributes}
            }
        natives = {path: state for path, state in natives.items() if path[:-1] not in faulty}
        packed = pack(contents, saving, anchors, root, excluded)
    names = {path: finding.name_of(layer) for path, layer in layers.items()}
    structs = mujoco.describe(anchors.values())
    return {"layers": names, **(packed or {}), "natives": natives, "structs": structs}


def _holds_pool(layer: Any) -> bool:
    """Then it is an inner vector env, whose own envs are asked in their turn."""
    return any(
        isinstance(value, OURS_IN_PLACE) for value in finding.state_attributes(layer).values()
    )


def _save_natives(
    path: Path,
    layer: Any,
    attributes: dict[str, Any],
    anchors: dict[int, tuple[Path, Any]],
    natives: dict[Path, Any],
    saving: Saving,
) -> Iterator[_Fault]:
    """Adds the layer's simulators and pools to `anchors`, and their states to `natives`."""
    for key, value in attributes.items():
        if id(value) not in anchors and (native := _in_place(value)):
            anchors[id(value)] = (*path, key), value
            is_ours = isinstance(value, OURS_IN_PLACE)
            try:
                natives[(*path, key)] = native.save_state(
                    saving.with_outside(None) if is_ours else saving
                )
            except TypeError as error:
                pass_on_interrupt(error)
                if is_ours:  # Its error names the env already.
                    raise
                yield path, (key,), error


def intern_again(state: dict[str, Any], saving: Saving) -> None:
    """A state from another process has its own copies of the chunks that its siblings have."""
    entries = (entry["chunks"] for entry in state["arrays"])
    natives = (n.get("chunks") if type(n) is dict else n for n in state.get("natives", {}).values())
    for chunks in (state["blobs"], *entries, *natives):
        if type(chunks) is list:
            chunks[:] = map(saving.intern, list(chunks))
    state["contents"] = saving.intern(state["contents"])


def _culprits(
    contents: dict[Path, dict[str, Any]], try_to_pack: Callable[[Any], Any]
) -> Iterator[_Fault]:
    """Each layer's first attribute that fails, followed down to the field that is at fault."""

    def first_failure(values: dict[Any, Any]) -> tuple[Any, Any, Exception] | None:
        for step, value in values.items():
            try:
                try_to_pack(value)
            except Exception as error:
                pass_on_interrupt(error)
                return step, value, error
        return None

    for path, content in contents.items():
        if not (failure := first_failure(content.get("attributes", content))):
            continue
        names, value, cause = [failure[0]], failure[1], failure[2]
        while len(names) < _DEEPEST_CULPRIT and (failure := first_failure(_named_fields(value))):
            names.append(name_of_step(failure[0]))
            value = failure[1]
        yield path, tuple(names), cause


def _named_fields(value: Any) -> dict[Any, Any]:
    own = {} if objects.is_code(value) else fields_of(value)
    return {step: part for step, part in own.items() if type(step[0]) is str and step[:2] != "__"}


def _refusal(
    name: str, layer: Any, culprit: tuple[str, ...], cause: BaseException, is_env: bool
) -> Exception:
    owner = type(layer).__name__
    problem, ways = str(cause), []
    if culprit:
        problem = f"`{owner}.{culprit[0]}` cannot be captured ({cause})"
    if culprit and culprit[0] not in ("state_dict", "__dict__"):
        path = ".".join([owner, *culprit])
        ways.append(f'If no result depends on it, pass `exclude=["{path}"]`.')
    ways.append(
        f"To save it, give {owner} the methods `state_dict()` and `load_state_dict(state)`."
    )
    if is_env:
        ways.append(
            "Or pass `exact=False`: such an env then keeps only its generator, and its next step "
            "reports a truncation."
        )
    else:
        ways.append("`exact=False` does not apply to a vector wrapper.")
    return Uncapturable(f"The state of {name} cannot be saved: {problem}. {' '.join(ways)}")


def layers_for(root: Any, name: str, state: dict[str, Any]) -> dict[Path, Any]:
    """The target's layers that are to take this state. Raises ValueError if they are others."""
    layers = {path: finding.follow(root, path) for path in state["layers"]}
    for path, layer in layers.items():
        if finding.name_of(layer) not in (saved := state["layers"][path], saved.split("<")[0]):
            raise _misfit(name, f"it has {saved} in place of {finding.name_of(layer)}")
    if len(set(map(id, layers.values()))) < len(layers):
        raise _misfit(name, "two of its inner envs are one object here")
    return layers


def _misfit(name: str, problem: str) -> ValueError:
    return ValueError(f"The state is for other envs: for {name}, {problem}.")


class Restoration:
    """A state that has been unpacked for its target, which is unchanged until `apply`.

    Making one raises ValueError if the state is for another env. One that is not applied must be
    cancelled.
    """

    def __init__(
        self, root: Any, name: str, state: dict[str, Any], loading: Loading, outside: Any = None
    ) -> None:
        self._name, self._layers = name, layers_for(root, name, state)
        self._changes: list[Change] = []
        self._replacements: dict[Any, Any] = {}
        unpacker = loading.unpacker or Unpacker
        self._unpacker = unpacker(root, state, loading, self._replacements, outside=outside)
        matches = finding.excluded_in(root, loading.exclusions)
        excluded = {(*path, *match.path) for path, own in matches.items() for match in own}
        try:
            for path, native_state in state["natives"].items():
                struct = state.get("structs", {}).get(path)
                if path in excluded:
                    continue
                if not (struct and self._add_struct(root, path, native_state, *struct)):
                    self._prepare(finding.follow(root, path), path[-1], native_state, loading)
            self._contents = self._unpacker.load_or_refuse(f"for {name}, it")
            if loading.exclusions.names:
                self._keep_excluded(matches, loading.exclusions)
        except BaseException:
            self.cancel()
            raise
        generators = {p: c["generator"] for p, c in self._contents.items() if "generator" in c}
        self.is_exact = not generators
        self._generators = copy.deepcopy(generators)

    def _add_struct(
        self, root: Any, path: Path, state: Any, class_name: str, model_path: Path | None
    ) -> bool:
        """For a target that has not built this MuJoCo struct yet, or not on the right model."""
        held = finding.follow(root, path)
        if type(held).__name__ == class_name and (
            not model_path or held.model is finding.follow(root, model_path)
        ):
            return False
        struct = self._replacements.setdefault(path, mujoco.new_struct(class_name, state))
        if model_path:
            self._replacements[model_path] = struct.model
        return True

    def _prepare(self, value: Any, key: str, state: Any, loading: Loading) -> None:
        if not (native := _in_place(value)):
            raise _misfit(self._name, f"there is no simulator in `{key}` to take it")
        try:
            self._changes.append(change := native.prepare_load(state, loading))
        except ValueError as error:
            if isinstance(value, OURS_IN_PLACE):  # Its error names the env already.
                raise
            raise _misfit(self._name, str(error)) from None
        # A new MjData brings a model along, which must win over one that came by itself.
        is_data = len(change.replacements) > 1
        for old, new in change.replacements.items():
            if is_data or old not in self._replacements:
                self._replacements[old] = new

    def _keep_excluded(self, matches: dict[Path, list[Any]], exclusions: Exclusions) -> None:
        """A name may match in the target, in the state, or in both."""
        in_state, stops, pairs = Exclusions(exclusions.names), self._unpacker.targets_own, []
        for path, content in self._contents.items():
            if "attributes" in content:
                layer, saved = self._layers[path], Variables(content["attributes"])
                found = in_state.note_all(saved, type(layer).__name__, stops)
                paths = [match.path for match in (*found, *matches.get(path, ()))]
                pairs.append((saved, Variables(finding.state_attributes(layer)), paths))
        exclusions.matched |= in_state.matched
        keep_targets_own(pairs, stops)

    def cancel(self) -> None:
        self._unpacker.discard()
        for change in self._changes:
            change.cancel()

    async def apply(self, resolve: Resolve) -> None:
        try:
            for change in self._changes:
                change.commit()
            for path, content in self._contents.items():
                layer = self._layers[path]
                if "state_dict" in content:
                    await resolve(layer.load_state_dict(content["state_dict"]))
                elif "generator" in content:
                    _assign(layer, content["generator"])
                else:
                    self._replace_attributes(layer, content["attributes"], content["kept"])
        except BaseException:
            for change in self._changes:
                change.fail()
            raise

    def rewind_generators(self) -> None:
        """After the reset that an inexact env gets, which has drawn from them."""
        for path, generator in self._generators.items():
            _assign(self._layers[path], generator)

    def _replace_attributes(self, layer: Any, saved: dict[str, Any], kept: list[str]) -> None:
        settings = finding.settings_of(layer)  # Older states hold some of these.
        saved = {key: value for key, value in saved.items() if key not in settings}
        for key, value in finding.state_attributes(layer).items():
            if saved.get(key) is None and finding.is_for_display(layer, value):
                saved.pop(key, None)
                mujoco.redirect_renderer(value, self._replacements)
            elif key not in saved and key not in kept:
                object.__delattr__(layer, key)
        if records_video(layer) and (film := saved.get("video_path")):
            saved["video_path"] = os.path.join(layer.video_folder, os.path.basename(film))
        _assign(layer, saved)


def _assign(layer: Any, attributes: dict[str, Any]) -> None:
    """Past any `__setattr__` or property, which would do more than the saved env did."""
    for key, value in attributes.items():
        if type(getattr(type(layer), key, None)).__name__ == "member_descriptor":
            object.__setattr__(layer, key, value)
        else:
            vars(layer)[key] = value
