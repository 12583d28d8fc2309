"""Make code that draws random numbers give the same result each time. No framework is imported for that."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


def seed() -> None:
    """Seed the generators that `optimize` can restore."""
    import numpy as np  # which `plan` does without

    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def seed_every_framework() -> None:
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(0)
    if paddle := sys.modules.get("paddle"):
        paddle.seed(0)
    seed()


@contextmanager
def kept() -> Iterator[None]:
    """Restore the random generators and PyTorch's thread count afterwards."""
    import numpy as np

    with ExitStack() as afterwards:
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            afterwards.enter_context(torch.random.fork_rng(devices=[]))
            afterwards.callback(torch.set_num_threads, torch.get_num_threads())
        yield
