"""Write keras2.h5 and keras2.npz with Keras 2. Run it in this folder, with `tf-keras` installed."""

import numpy as np
import tf_keras as keras


class Scale(keras.layers.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {**super().get_config(), "factor": self.factor}


keras.utils.set_random_seed(0)
image = keras.Input((6, 6, 3), name="image")
x = keras.layers.Conv2D(4, 3, activation="relu")(image)
x = keras.layers.BatchNormalization(moving_mean_initializer="uniform")(x)
x = Scale(3.0)(keras.layers.GlobalAveragePooling2D()(x))
model = keras.Model(image, keras.layers.Dense(5, name="scores")(x))
model.compile("adam", "mse")
model.save("keras2.h5")
feed = np.random.default_rng(0).standard_normal((4, 6, 6, 3), np.float32)
np.savez("keras2.npz", image=feed, scores=model(feed).numpy())
