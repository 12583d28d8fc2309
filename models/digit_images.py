"""The 8x8 digit images that scikit-learn ships (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Digits = tuple[NDArray[Any], NDArray[Any]]
HELD_OUT = 360


def split() -> tuple[Digits, Digits]:
    """Return the training and the held-out digits, each as images from 0 to 1 and their labels."""
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.images))
    images, labels = (digits.images[order] / 16).astype(np.float32), digits.target[order].astype(np.int64)
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])
