"""Tensors out, tensors or arrays in."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecenv._data.values import as_numpy, snapshot
from vecenv._layers import wrapped_layers
from vecenv._wording import import_extra
from vecenv.envs._base import PoolVectorEnv
from vecenv.wrappers._either import EitherWrapper

_NUMBERS = (bool, int, float, np.number, np.bool_)
_TENSOR_CODES = "?bhilqBHILefdFD"


class TorchWrapper(EitherWrapper):
    """Converts observations, rewards, flags and numeric infos to tensors on `device`.

    Rewards have `reward_dtype`, float32 by default. A vector env's `final_obs` becomes a list with
    one entry per env. Text and other values that are not numbers are left alone. No returned
    tensor changes later. Actions may be tensors or arrays, and may require grad.

    Each array is copied once, and not at all directly over one of our classes with `copy=True`.
    For a CUDA device that copy goes to pinned memory. On MPS, float64 becomes float32.

    `device="cuda"` means the GPU that is current when the wrapper is made.
    """

    device: Any
    reward_dtype: Any

    def __init__(self, env: Any, device: Any = None, reward_dtype: Any = None) -> None:
        torch = import_extra("torch", "torch")
        super().__init__(env, device=device, reward_dtype=reward_dtype)
        self.device = torch.device("cpu" if device is None else device)
        if self.device.type in ("cuda", "xpu") and self.device.index is None:
            # Without an index it would mean each thread's current GPU, which in a worker is 0.
            index = getattr(torch, self.device.type).current_device()
            self.device = torch.device(self.device.type, index)
        self.reward_dtype = reward_dtype or torch.float32

    @property
    def _converter(self) -> Converter:
        space = self.single_observation_space if self._is_vector else self.observation_space
        gets_own_arrays = isinstance(self.env, PoolVectorEnv) and self.env.copy
        return Converter(space, self.device, self.reward_dtype, gets_own_arrays)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Reset the env, and return its results as tensors. `options` may hold tensors."""
        observations, infos = self.env.reset(seed=seed, options=as_numpy(options))
        return self._converter.observations(observations), self._converter.infos(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Step the env with tensors or arrays, and return its results as tensors."""
        actions, converter = as_numpy(actions), self._converter
        if not isinstance(self.env, PoolVectorEnv):
            actions = snapshot(actions)  # The env may keep or edit what is the tensor's memory.
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        rewards = converter.rewards(rewards)
        return (
            converter.observations(observations),
            rewards if self._is_vector else rewards.reshape(()),
            converter.convert(np.asarray(terminated, np.bool_)),
            converter.convert(np.asarray(truncated, np.bool_)),
            converter.infos(infos),
        )

    def sample(self) -> Any:
        """A random action, as tensors."""
        return self._converter.convert(self.action_space.sample())


class Converter(NamedTuple):
    """Makes a TorchWrapper's tensors. It holds no env, and so can be sent to a worker."""

    observation_space: Any
    device: Any
    reward_dtype: Any
    gets_own_arrays: bool
    """Whether the env copies what it gives, so that we need not."""

    def observations(self, value: Any) -> Any:
        return self.convert(_with_float_dtypes(self.observation_space, value))

    def rewards(self, rewards: Any) -> Any:
        return self._tensor(np.asarray(rewards)).to(self.reward_dtype)

    def convert(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.convert(item) for key, item in value.items()}
        if isinstance(value, tuple):
            items = [self.convert(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, (np.ndarray, *_NUMBERS)):
            array = np.asarray(value)
            if array.dtype.char in _TENSOR_CODES:
                return self._tensor(array)
            if array.dtype.kind == "u":  # NumPy has two types of uint64, and torch knows one.
                return self._tensor(array.view(np.uint64))
        return value

    def infos(self, infos: Any) -> Any:
        if isinstance(infos, list):  # Behind Gymnasium's DictInfoToList.
            return [self.infos(info) for info in infos]
        return {key: self._convert_info(key, value) for key, value in infos.items()}

    def _convert_info(self, key: Any, value: Any) -> Any:
        if key == "final_obs":
            is_per_env = isinstance(value, np.ndarray) and value.dtype.hasobject
            return [*map(self.observations, value)] if is_per_env else self.observations(value)
        if isinstance(value, dict):
            return self.infos(value)
        return value if isinstance(value, tuple) else self.convert(value)

    def _tensor(self, array: Any) -> Any:
        import torch

        if self.device.type == "cuda":
            # Torch keeps a pinned block from reuse until the transfer out of it has finished.
            dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
            staging = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
            staging.numpy()[...] = array
            return staging.to(self.device, non_blocking=True)
        if self.device.type == "mps" and array.dtype.char in "dD":  # It has no double precision.
            array = array.astype(np.float32 if array.dtype.char == "d" else np.complex64)
        if not (self.gets_own_arrays and array.flags.carray):
            array = array.copy()
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)


def converter_of(env: Any) -> Converter | None:
    layers = (layer for layer in wrapped_layers(env) if isinstance(layer, TorchWrapper))
    return next((layer._converter for layer in layers), None)


def _with_float_dtypes(space: Any, value: Any) -> Any:
    """Envs often give float64 for a float32 space, which a float32 network would refuse."""
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {key: _with_float_dtypes(space.get(key), item) for key, item in value.items()}
    if isinstance(space, spaces.Tuple) and isinstance(value, tuple):
        return tuple(map(_with_float_dtypes, space.spaces, value))
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f" and value is not None:
        return np.asarray(value, space.dtype)
    return value
