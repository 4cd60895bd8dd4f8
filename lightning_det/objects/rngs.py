"""One way to save, restore, seed and digest the random generators of Python, NumPy and torch."""

import random
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from lightning_det.hashing import fingerprint
from lightning_det.objects.keys import derive

Rngs = dict[str, Any]

RNG_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
HOST_RNGS: Rngs = {
    "python": random._inst,
    "numpy": np.random.mtrand._rand,
    "torch": torch.default_generator,
}
# While a stream keeps a global generator for its threads, the copy here holds the state that all other code had.
STAND_INS: Rngs = {}
_SEED_BYTES = 8  # at the start of the state of torch's CPU generator
_PYTHON_STATE = struct.Struct("<625I")


class _AcceleratorRng:
    """The default generator of an accelerator, which only CUDA offers as an object."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def get_state(self) -> torch.Tensor:
        return torch.get_device_module(self._device).get_rng_state(self._device)

    def set_state(self, state: torch.Tensor) -> None:
        torch.get_device_module(self._device).set_rng_state(state, self._device)

    def manual_seed(self, seed: int) -> None:
        torch.get_device_module(self._device).manual_seed(seed)


def global_rngs(device: torch.device) -> Rngs:
    """The generators that code on this rank uses when it names none."""
    if device.type == "cuda":
        if not torch.cuda.default_generators:
            torch.cuda.init()
        return {**HOST_RNGS, **STAND_INS, "cuda": torch.cuda.default_generators[device.index or 0]}
    if device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state"):
        return {**HOST_RNGS, **STAND_INS, device.type: _AcceleratorRng(device)}
    return HOST_RNGS | STAND_INS


def _bits_of(rng: Any) -> Any:
    return getattr(rng, "bit_generator", rng)


def get_state(rng: Any) -> Any:
    if isinstance(rng, random.Random):
        return rng.getstate()
    if isinstance(rng, np.random.RandomState):
        return rng.get_state(legacy=False)
    if isinstance(rng, np.random.Generator | np.random.BitGenerator):
        return _bits_of(rng).state
    return rng.get_state()


def set_state(rng: Any, state: Any) -> None:
    if isinstance(rng, random.Random):
        rng.setstate(state)
    elif isinstance(rng, np.random.Generator | np.random.BitGenerator):
        _bits_of(rng).state = state
    elif isinstance(rng, np.random.RandomState) and state["bit_generator"] == "MT19937":
        # NumPy reads the key item by item, which is five times faster from a list.
        rng.set_state(state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}})
    else:
        rng.set_state(state)


def seed(rng: Any, key: int) -> None:
    if isinstance(rng, random.Random):
        rng.seed(key)
    elif isinstance(rng, np.random.RandomState):
        if isinstance(rng._bit_generator, np.random.MT19937):
            rng.seed(key >> 32)
        else:
            rng.set_state(np.random.RandomState(type(rng._bit_generator)(key)).get_state(legacy=False))
    elif isinstance(rng, np.random.Generator | np.random.BitGenerator):
        bits = _bits_of(rng)
        bits.state = type(bits)(key).state
    else:
        rng.manual_seed(key)


def digest(rng: Any) -> int:
    state = get_state(rng)
    if isinstance(rng, random.Random):
        return xxhash.xxh3_64_intdigest(_PYTHON_STATE.pack(*state[1]) + repr(state[2]).encode())
    if isinstance(state, torch.Tensor):
        return xxhash.xxh3_64_intdigest(state.numpy().data)
    if state["bit_generator"] == "MT19937":
        rest = (state["state"]["pos"], state.get("has_gauss", 0), state.get("gauss", 0.0))
        return xxhash.xxh3_64_intdigest(state["state"]["key"].tobytes() + repr(rest).encode())
    return fingerprint(state)


def skip_one(rng: Any) -> None:
    """Advances the generator by one draw. Its initial seed stays as it is."""
    if isinstance(rng, torch.Generator):
        torch.rand((), generator=rng, device=rng.device)
    elif isinstance(rng, np.random.BitGenerator):
        rng.random_raw()
    elif not isinstance(rng, _AcceleratorRng):
        rng.random()


def mix_in(rng: Any, key: int) -> None:
    """Reseeds a generator from its state and the key, so equal generators stay equal. `torch.initial_seed()` stays."""
    state = get_state(rng)
    seed(rng, derive(key, digest(rng)))
    if rng is torch.default_generator:
        rng.set_state(torch.cat([state[:_SEED_BYTES], rng.get_state()[_SEED_BYTES:]]))
    skip_one(rng)  # otherwise the generator would look as if the script had just seeded it


@contextmanager
def preserved(rngs: Iterable[Any]) -> Iterator[None]:
    """Leaves the generators as it found them."""
    states = [(rng, get_state(rng)) for rng in rngs]
    try:
        yield
    finally:
        for rng, state in states:
            set_state(rng, state)
