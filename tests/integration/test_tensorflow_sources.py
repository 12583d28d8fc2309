import runpy
import shutil

import numpy as np
import pytest
from support import DATA, normal

from pipeline.errors import PipelineError

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.filterwarnings("ignore")

X, IMAGE, W = normal(6, 8), normal(4, 6, 6, 3), normal(8, 4)
LAYERS = """
import keras

class Scale(keras.layers.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor
    def call(self, x):
        return x * self.factor
    def get_config(self):
        return {**super().get_config(), "factor": self.factor}

def build():
    layers = keras.layers
    body = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Dropout(0.5), Scale(2.0), layers.Flatten()]
    return keras.Sequential([keras.Input((6, 6, 3), name="image"), *body, layers.Dense(5, name="scores")])
"""


@pytest.fixture
def cnn(project):
    keras.utils.set_random_seed(123)
    return runpy.run_path(project.write("models/layers.py", LAYERS))["build"]()


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.engine_or_graph
def test_a_keras_file_with_a_custom_layer(project, cnn, suffix):
    cnn.save(project.root / f"models/m{suffix}")
    project.single("tensorflow", f"models/m{suffix}", {"image": IMAGE})
    with pytest.raises(PipelineError, match="custom_objects"):
        project.update()
    project.single("tensorflow", f"models/m{suffix}", {"image": IMAGE}, custom_objects=["models/layers.py:Scale"])
    project.expect({"image": IMAGE}, scores=cnn(IMAGE))


@pytest.mark.engine_or_graph
def test_a_keras_2_file_gives_keras_2s_outputs(project, cnn):
    stored = np.load(DATA / "keras2.npz")
    shutil.copy(DATA / "keras2.h5", project.root / "models")
    feed = {"image": stored["image"]}
    project.single("tensorflow", "models/keras2.h5", feed, custom_objects="models/layers.py:Scale")
    project.expect(feed, scores=stored["scores"])


@pytest.mark.parametrize("data", [IMAGE, IMAGE.transpose(0, 3, 1, 2)], ids=["nhwc", "nchw"])
@pytest.mark.engine_or_graph
def test_a_function_with_weights_and_an_nchw_input(project, cnn, data):
    cnn.save_weights(project.root / "models/m.weights.h5")
    project.single("tensorflow", "models/layers.py:build", {"image": data}, weights="models/m.weights.h5", nchw="image")
    project.expect({"image": IMAGE.transpose(0, 3, 1, 2)}, scores=cnn(IMAGE))


def test_a_wrong_nchw_name_is_refused(project, cnn):
    project.single("tensorflow", "models/layers.py:build", {"image": IMAGE}, nchw=["imag"])
    with pytest.raises(PipelineError, match=r"models\.m\.nchw: .*Did you mean 'image'"):
        project.update()


def two_by_two():
    left, right = keras.Input((8,), name="z_left"), keras.Input((8,), name="a_right")
    outputs = [keras.layers.Dense(4, name="z_first")(left - right), keras.layers.Dense(4, name="a_second")(right)]
    return keras.Model([left, right], outputs), {"a_right": normal(6, 8, seed=1), "z_left": X}


@pytest.mark.engine_or_graph
def test_lookalike_keras_inputs_and_outputs_keep_their_names(project):
    model, feed = two_by_two()
    model.save(project.root / "models/m.keras")
    project.single("tensorflow", "models/m.keras", feed)
    first, second = model([feed["z_left"], feed["a_right"]])
    project.expect(feed, z_first=first, a_second=second)


@pytest.fixture
def saved_model(project):
    module = tf.Module()
    module.w = tf.Variable(W)
    specs = [tf.TensorSpec([None, 8], name="z"), tf.TensorSpec([None, 8], name="a")]
    module.many = tf.function(lambda z, a: {f"output_{i}": z @ module.w * (i + 1) - a[:, :4] for i in range(12)}, specs)
    module.plain = tf.function(lambda z: {"projected": z @ module.w}, specs[:1])
    tf.saved_model.save(module, project.root / "models/saved", {"many": module.many, "plain": module.plain})
    feed = {"a": normal(6, 8, seed=1), "z": X}
    return feed, {f"output_{i}": X @ W * (i + 1) - feed["a"][:, :4] for i in range(12)}


@pytest.mark.engine_or_graph
def test_a_saved_model_with_a_choice_of_signature(project, saved_model):
    feed, wanted = saved_model
    project.single("tensorflow", "models/saved", feed)
    with pytest.raises(PipelineError, match=r"signature: .*Choose from: many, plain"):
        project.update()
    project.single("tensorflow", "models/saved", feed, signature="many")
    project.expect(feed, **wanted)
    project.single("tensorflow", "models/saved", {"z": X}, signature="plain")
    project.expect({"z": X}, projected=X @ W)


@pytest.mark.engine_or_graph
def test_a_tflite_file_keeps_its_signatures_names(project, saved_model):
    feed, wanted = saved_model
    converter = tf.lite.TFLiteConverter.from_saved_model(str(project.root / "models/saved"), signature_keys=["many"])
    (project.root / "models/m.tflite").write_bytes(converter.convert())
    project.single("tensorflow", "models/m.tflite", feed)
    project.expect(feed, **wanted)


@pytest.mark.parametrize(
    "body",
    [
        "return tf.function(lambda x: {'y': x @ w})",
        "return tf.function(lambda t: {'y': t @ w}, [tf.TensorSpec([None, 8], name='x')])",
        "return type('Net', (keras.Model,), {'call': lambda self, x: {'y': x @ w}})()",
    ],
    ids=["tf.function", "with a signature", "subclassed"],
)
@pytest.mark.engine_or_graph
def test_a_function_may_return_any_callable(project, body):
    head = f"import keras, tensorflow as tf\ndef build():\n    w = tf.Variable({W.tolist()})\n"
    project.write("models/net.py", f"{head}    {body}")
    project.single("tensorflow", "models/net.py:build", {"x": X})
    project.expect({"x": X}, y=X @ W)


@pytest.fixture
def version_1(project):
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 8], name="inputs/x")
        y = tf.tanh(x @ v1.get_variable("w", initializer=W), name="head/y")
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y - v1.placeholder(tf.float32, name="target")))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(project.root / "models/model.ckpt"))
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["head/y"])
    (project.root / "models/frozen.pb").write_bytes(frozen.SerializeToString())
    return {"inputs/x": X}, {"head/y": np.tanh(X @ W)}


@pytest.mark.engine_or_graph
def test_a_frozen_graph(project, version_1):
    feed, wanted = version_1
    project.single("tensorflow", "models/frozen.pb", feed)
    project.expect(feed, **wanted)


@pytest.mark.engine_or_graph
def test_a_tf1_checkpoint_is_hashed_with_its_data_files(project, version_1):
    feed, wanted = version_1
    project.single("tensorflow", "models/model.ckpt.meta", feed, outputs=["head/y"])
    project.expect(feed, **wanted)
    assert "model.ckpt.data-00000" in (project.root / "stages/save/m.json").read_text()


def test_an_operation_that_tf2onnx_lacks_is_named(project):
    project.write("models/net.py", "import tensorflow as tf\ndef build(): return lambda x: tf.math.lgamma(abs(x))")
    project.single("tensorflow", "models/net.py:build", {"x": X})
    with pytest.raises(PipelineError, match=r"(?s)cannot convert.*Lgamma"):
        project.update()


@pytest.mark.engine_or_graph
def test_gelu_and_a_recurrent_loop_in_fp16(project):
    layers = [keras.layers.Dense(8, activation="gelu"), keras.layers.GRU(8), keras.layers.Dense(4, name="y")]
    model, x = keras.Sequential([keras.Input((6, 3), name="x"), *layers]), normal(4, 6, 3)
    model.save(project.root / "models/m.keras")
    project.single("tensorflow", "models/m.keras", {"x": x}, engine={"precision": "fp16"})
    assert project.expect({"x": x}, y=model(x))["low_precision_nodes"] > 0


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.engine_or_graph
def test_a_uint8_image_is_resized_and_a_constant_captured(project, method):
    text = f"""
        import tensorflow as tf

        def build():
            mean, image = tf.constant([1.0, 2.0, 3.0]), tf.TensorSpec([None, 6, 6, 3], tf.uint8, name="image")
            body = lambda image: tf.cast(tf.image.resize(image, [12, 12], "{method}"), tf.float32) - mean
            return tf.function(body, input_signature=[image])
    """
    feed = {"image": np.uint8(np.abs(IMAGE) * 60)}
    function = runpy.run_path(project.write("models/net.py", text))["build"]()
    project.single("tensorflow", "models/net.py:build", feed)
    project.expect(feed, output=function(feed["image"]).numpy())
