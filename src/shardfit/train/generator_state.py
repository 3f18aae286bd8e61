"""The state of a generator of random numbers: Python's, NumPy's or torch's."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from shardfit import torch_private

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class GeneratorState:
    """A snapshot. The modules `random` and `numpy.random` stand for their global generators."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        self._state = self._read()

    def has_moved(self) -> bool:
        if not isinstance(self._state, torch.Tensor):
            return pickle.dumps(self._read()) != pickle.dumps(self._state)
        with torch_private.without_dispatch_modes():
            return not self._state.equal(self._read())

    def restore(self) -> None:
        if isinstance(self.generator, np.random.Generator):
            self.generator.bit_generator.state = self._state
        elif hasattr(self.generator, "setstate"):
            self.generator.setstate(self._state)
        else:
            self.generator.set_state(self._state)

    def _read(self) -> Any:
        if isinstance(self.generator, np.random.Generator):
            return self.generator.bit_generator.state
        return self.generator.getstate() if hasattr(self.generator, "getstate") else self.generator.get_state()


def rewind(states: list[GeneratorState]) -> bool:
    """Put the generators back, and say whether any had moved."""
    moved = [state for state in states if state.has_moved()]
    for state in moved:
        state.restore()
    return bool(moved)
