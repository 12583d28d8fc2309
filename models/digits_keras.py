"""A small Keras CNN that learns the digits in a few seconds."""

from collections.abc import Iterator
from typing import Any

import digit_images
import keras


def build(epochs: int = 12) -> Any:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(10, name="logits"),
        ]
    )
    model.compile(keras.optimizers.Adam(5e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    images, labels = digit_images.split()[0]
    model.fit(images[..., None], labels, batch_size=64, epochs=epochs, verbose=0)
    return model


def samples() -> Iterator[dict[str, Any]]:
    images, labels = digit_images.split()[1]
    yield {"image": images[..., None], "labels": labels}
