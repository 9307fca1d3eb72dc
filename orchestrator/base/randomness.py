"""The global random generators of Python, NumPy and torch, as one state."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


class RandomState:
    """Every global generator, as it is now."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), self.torch_states()

    @staticmethod
    def torch_states() -> list[Tensor]:
        return [generator.get_state() for generator in default_generators()]

    @staticmethod
    def seed(value: int) -> None:
        """Seed the CPU's generators."""
        torch.default_generator.manual_seed(value)
        random.seed(value)
        np.random.seed(value % 2**32)

    def dump(self) -> dict[str, Any]:
        """As tensors and JSON values."""
        version, words, gauss = self._python
        kind, keys, *rest = self._numpy
        return {
            "python": [version, torch.tensor(words), gauss],
            "numpy": [kind, torch.tensor(np.asarray(keys, np.int64)), *rest],
            "torch": self._torch,
        }

    @staticmethod
    def load(dumped: dict[str, Any]) -> None:
        (version, words, gauss), (kind, keys, *rest) = dumped["python"], dumped["numpy"]
        state = RandomState()
        state._python, state._torch = (version, tuple(words.tolist()), gauss), dumped["torch"][: len(state._torch)]
        state._numpy = (kind, keys.numpy().astype(np.uint32), *rest)  # type: ignore[assignment]
        state.restore()

    def torch_moved(self) -> bool:
        return not all(map(torch.equal, self.torch_states(), self._torch))

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in zip(default_generators(), self._torch):
            generator.set_state(state)
