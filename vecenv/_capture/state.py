"""One env's saved state: making it, checking that it fits, and applying it."""

from __future__ import annotations

import pickle
from typing import Any

from vecenv._capture import layers as finding
from vecenv._capture.layers import InPlace, Path
from vecenv._capture.pickling import Packer, Unpacker
from vecenv._capture.simulators import in_place
from vecenv._interrupts import pass_on_interrupt

_GENERATOR = ("_np_random", "_np_random_seed", "np_random")


class Uncapturable(ValueError, TypeError):
    """Also a TypeError, because that is what pickle raises."""


def capture(
    root: Any,
    name: str,
    exact: bool,
    interned: dict[bytes, bytes] | None = None,
    lenient: bool = True,
) -> dict[str, Any]:
    """Unless `exact`, a layer that cannot be captured keeps only its generator, if `lenient`."""
    interned = {} if interned is None else interned
    layers = finding.find_layers(root)
    anchors: dict[int, tuple[Path, Any]] = {
        id(layer): (path, layer) for path, layer in layers.items()
    }
    contents: dict[Path, dict[str, Any]] = {}
    natives: dict[Path, Any] = {}
    faults: dict[Path, tuple[str, BaseException]] = {}
    for path, layer in layers.items():
        if finding.speaks_for_itself(layer):
            contents[path] = {"state_dict": layer.state_dict()}
            continue
        attributes = finding.attributes_of(layer)
        kept = [key for key, value in attributes.items() if finding.is_for_display(layer, value)]
        changing = {key: value for key, value in attributes.items() if key not in kept}
        contents[path] = {"attributes": changing, "kept": kept}
        for key, value in changing.items():
            if id(value) not in anchors and (native := in_place(value)):
                anchors[id(value)] = (*path, key), value
                try:
                    natives[(*path, key)] = _interned(native.save_state(exact), interned)
                except TypeError as error:
                    pass_on_interrupt(error)
                    if isinstance(value, InPlace):
                        raise
                    faults[path] = key, error

    packer = Packer(anchors, interned)
    try:
        pickled = packer.pack(contents)
    except Exception as error:
        pass_on_interrupt(error)
        faults |= _faults(contents, anchors) or {(): ("an attribute", error)}
    if faults:
        path, (culprit, cause) = next(iter(faults.items()))
        if exact or not lenient:
            raise _refusal(name, layers[path], culprit, cause, lenient) from cause
        for path in faults:
            attributes = finding.attributes_of(layers[path])
            contents[path] = {
                "generator": {k: attributes[k] for k in _GENERATOR if k in attributes}
            }
        natives = {path: state for path, state in natives.items() if path[:-1] not in faults}
        packer = Packer(anchors, interned)
        pickled = packer.pack(contents)
    return {
        "layers": {path: finding.name_of(layer) for path, layer in layers.items()},
        "contents": pickled,
        "blobs": packer.blobs,
        "natives": natives,
    }


def _interned(state: Any, interned: dict[bytes, bytes]) -> Any:
    """A simulator's chunks as the objects that its siblings have, which pickle writes once."""
    is_chunks = isinstance(state, list) and all(type(chunk) is bytes for chunk in state)
    return [interned.setdefault(chunk, chunk) for chunk in state] if is_chunks else state


def intern_again(state: dict[str, Any], interned: dict[bytes, bytes]) -> None:
    """For states from several workers."""
    state["blobs"] = _interned(state["blobs"], interned)
    state["natives"] = {path: _interned(each, interned) for path, each in state["natives"].items()}


def _faults(
    contents: dict[Path, dict[str, Any]], anchors: dict[int, tuple[Path, Any]]
) -> dict[Path, tuple[str, BaseException]]:
    faults: dict[Path, tuple[str, BaseException]] = {}
    for path, content in contents.items():
        for key, value in content.get("attributes", content).items():
            try:
                Packer(anchors, {}).pack(value)
            except Exception as error:
                pass_on_interrupt(error)
                faults.setdefault(path, (key, error))
    return faults


def _refusal(name: str, layer: Any, culprit: str, cause: BaseException, lenient: bool) -> Exception:
    owner = type(layer).__name__
    way_out = (
        "Or pass `exact=False`: such an env then keeps only its generator, and its next step "
        "reports a truncation."
        if lenient
        else "`exact=False` does not apply to a vector wrapper."
    )
    return Uncapturable(
        f"The state of {name} cannot be saved: `{owner}.{culprit}` cannot be captured ({cause}). "
        f"Give {owner} the methods `state_dict()` and `load_state_dict(state)`. {way_out}"
    )


class Restoration:
    """Making one changes nothing, and raises ValueError if the state is for another env."""

    def __init__(self, root: Any, name: str, state: dict[str, Any]) -> None:
        self._root, self._name, self._natives = root, name, state["natives"]
        self._layers = {path: finding.follow(root, path) for path in state["layers"]}
        for path, layer in self._layers.items():
            if finding.name_of(layer) not in (saved := state["layers"][path], saved.split("<")[0]):
                problem = f"it has {state['layers'][path]} in place of {finding.name_of(layer)}"
                raise self._misfit(problem)
        if len(set(map(id, self._layers.values()))) < len(self._layers):
            raise self._misfit("two of its inner envs are one object here")
        try:
            self._contents = Unpacker(root, state["contents"], state["blobs"]).load()
        except (pickle.UnpicklingError, AttributeError, ImportError, EOFError) as error:
            pass_on_interrupt(error)
            raise self._misfit(f"it does not unpickle here ({error!r})") from error
        self.is_exact = not any("generator" in content for content in self._contents.values())

    def _misfit(self, problem: str) -> ValueError:
        return ValueError(f"The state is for other envs: for {self._name}, {problem}.")

    def check(self) -> None:
        self._load_natives(only_check=True)

    def _load_natives(self, only_check: bool) -> None:
        for path, state in self._natives.items():
            value = finding.follow(self._root, path)
            if not (native := in_place(value)):
                raise self._misfit(f"there is no simulator in `{path[-1]}` to take it")
            try:
                native.load_state(state, only_check)
            except ValueError as error:
                pass_on_interrupt(error)
                raise error if isinstance(value, InPlace) else self._misfit(str(error)) from None

    def apply(self, only_generators: bool = False) -> None:
        if not only_generators:
            self._load_natives(only_check=False)
        for path, content in self._contents.items():
            layer = self._layers[path]
            if only_generators or "generator" in content:
                _assign(layer, content.get("generator", {}))
            elif "state_dict" in content:
                layer.load_state_dict(content["state_dict"])
            else:
                saved = content["attributes"]
                for key, value in finding.attributes_of(layer).items():
                    is_new = key not in saved and key not in content["kept"]
                    if is_new and not finding.is_for_display(layer, value):
                        object.__delattr__(layer, key)
                _assign(layer, saved)


def _assign(layer: Any, attributes: dict[str, Any]) -> None:
    """Past any `__setattr__` or property, which would do more than the saved env did."""
    for key, value in attributes.items():
        if type(getattr(type(layer), key, None)).__name__ == "member_descriptor":
            object.__setattr__(layer, key, value)
        else:
            vars(layer)[key] = value
