"""An export is right for inputs that no sample shows, or is refused with its cause."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, GOOD, assert_close, dense, graph, normal
from torch import nn
from torch.nn import functional

import pipeline
from pipeline.data import guards
from pipeline.errors import EngineError, InputError, PipelineError, ShapeError
from pipeline.runtime import Batcher, Engine, Manifest
from pipeline.runtime.manifest import Range
from pipeline.sources.torch import assumptions

pytestmark = pytest.mark.engine_or_graph
R = torch.randn
IMAGES = {"inputs": {"x": {"shape": ["batch", 3, "h", "w"]}}}


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def module(forward, **parts):
    net = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        net.register_buffer(name, part) if torch.is_tensor(part) else setattr(net, name, part)
    return net.eval()


def sizes(low, high):
    return {"min": low, "max": high}


def check(net, samples, probes, **settings):
    result = pipeline.optimize(net, samples, **settings)
    assert result.status == GOOD, result.reason
    with result.load(DEVICE) as engine, torch.no_grad():
        for feed in probes:
            arrays = {name: value.numpy() if torch.is_tensor(value) else value for name, value in feed.items()}
            assert_close(next(iter(engine(arrays).values())), net(**feed))
    return result


def turned(self, x):
    x = x.transpose(2, 3) if x.shape[2] > x.shape[3] else x
    return self.conv(x).amax((2, 3))


def test_a_branch_on_sizes_is_refused_by_its_line_only_where_the_range_crosses_it(project):
    net, samples = module(turned, conv=nn.Conv2d(3, 4, 3)), [{"x": R(2, 3, 12, 20)}]
    line = rf"test_sound_exports.py:{turned.__code__.co_firstlineno + 1}\b"
    with pytest.raises(ShapeError, match=rf"h=9, w=8, which is in the range.*{line}"):
        pipeline.optimize(net, samples, dims={"h": sizes(8, 24), "w": sizes(8, 24)}, **IMAGES)
    check(net, samples, [{"x": R(1, 3, 16, 16)}], dims={"h": sizes(8, 16), "w": sizes(16, 24)}, **IMAGES)


def test_an_engines_wider_range_is_held_to_the_guards_too(project):
    code = (
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x): return x * (2 if x.shape[1] == 9 else 3)"
    )
    project.write("models/net.py", code)
    own = {"inputs": {"x": {"shape": ["batch", "n"]}}, "dims": {"n": sizes(2, 6)}}
    project.single("torch", "models/net.py:Net", {"x": normal(4, 4)}, {"dims": {"n": {"max": 30}}}, **own)
    with pytest.raises(PipelineError, match=r"precision@e.*n=9.*net.py:3"):
        project.update()


@given(st.integers(1, 9), st.integers(0, 12), st.integers(1, 3), st.integers(2, 5), st.integers(0, 30))
def test_a_range_is_refused_exactly_where_a_size_breaks_the_guard(low, count, step, window, most):
    ranges = {"a": Range(low, (low,), low + count * step, step), "b": Range(1, (1,), 3)}
    guard = guards.Guard(["Or", ["Equality", ["Mod", "a", window], 0], ["LessThan", ["Mul", "a", "b"], most]])
    points = itertools.product(range(low, low + count * step + 1, step), (1, 2, 3))
    if all(a % window == 0 or a * b <= most for a, b in points):
        guards.refuse_range([guard], ranges)
    else:
        with pytest.raises(ShapeError):
            guards.refuse_range([guard], ranges)


def test_adaptive_pooling_is_right_at_every_size():
    net = module(lambda self, x: functional.adaptive_avg_pool2d(x, (3, 5)))
    probes = [{"x": R(2, 3, h, w)} for h, w in ((7, 16), (13, 4), (15, 15))]
    check(net, [{"x": R(2, 3, 9, 10)}], probes, dims={"h": sizes(4, 16), "w": sizes(4, 16)}, **IMAGES)


def test_a_query_that_sees_no_key_gives_zeros():
    net = module(
        lambda self, x, keep: functional.scaled_dot_product_attention(x, x, x, keep[:, None, None] & self.low),
        low=torch.ones(5, 5).tril() > 0,
    )
    left = torch.arange(5) >= torch.tensor([[0], [3]])
    check(net, [{"x": R(2, 2, 5, 8), "keep": torch.ones_like(left)}], [{"x": R(2, 2, 5, 8), "keep": left}])


def configured(self, x, mask=None, return_dict=True, options=None, scale=1.0, steps=1):
    for _ in range(steps):
        x = self.head(x if mask is None else x * mask) * scale
    x = x + options["shift"] if options["mode"] == "add" else x
    return {"y": x} if return_dict else x


def test_python_values_are_constants_or_inputs_and_another_constant_is_refused():
    net, shift = module(configured, head=nn.Linear(4, 4)), R(3, 4)
    feed = {"x": R(3, 4), "mask": None, "return_dict": False, "options": {"mode": "add", "shift": shift}, "scale": 2.0}
    with pytest.raises(PipelineError, match=r"'steps' decides a branch or a loop.*constants: \[steps\]"):
        pipeline.optimize(net, [{**feed, "steps": 2}])
    with pytest.raises(PipelineError, match="feed 2 of `samples` does not have mask=None"):
        pipeline.optimize(net, [feed, {**feed, "mask": R(3, 4)}])
    result = pipeline.optimize(net, [{**feed, "steps": 2}], constants=["steps"])
    assert Manifest.load(result.folder).constants == {
        "mask": None,
        "return_dict": False,
        "options.mode": "add",
        "steps": 2,
    }
    given = {**feed, "x": feed["x"].numpy(), "options": {"mode": "add", "shift": shift.numpy()}, "scale": 0.5}
    with result.load(DEVICE) as engine:
        assert_close(engine(given)["output"], net(**{**feed, "scale": 0.5}, steps=2).detach())
        for other in ({"steps": 3}, {"mask": given["x"]}, {"return_dict": 0}, {"options": {"mode": "none"}}):
            with pytest.raises(InputError, match="was built for"):
                engine({**given, **other})


def counted(self, x, steps):
    for _ in range(steps):
        x = x.tanh()
    return x


def clamped(self, x):
    x = x.clone()
    x.view(x.shape[0], -1).clamp_(-6, 6)
    return self.rnn(x)[0]


def drifting(self, x):
    self.level.mul_(0.999).add_(0.001 * x.mean(0))
    return x - self.level


SEQUENCES = [{"x": R(2, n, 4)} for n in (5, 9)]
GRU = {"rnn": nn.GRU(4, 32, batch_first=True)}


@pytest.mark.parametrize(
    ("net", "samples", "settings", "message"),
    [
        (module(counted), [{"x": R(2, 4), "steps": torch.tensor(2)}], {}, r"reads it into Python"),
        (module(counted), [{"x": R(2, 4), "steps": torch.tensor(2)}], {"exporter": "torchscript"}, "reads 'steps' in"),
        (module(clamped, **GRU), SEQUENCES, {}, r"in place through a view at test_sound_exports.py:\d+"),
        (module(lambda s, x: s.rnn(x * 2 if x.max() > 9 else x)[0], **GRU), SEQUENCES, {}, "branches on its data"),
        (module(lambda s, x: s.rnn(x * 2 if x.shape[1] == 6 else x)[0], **GRU), SEQUENCES, {}, "x_1=6.*branches"),
        (module(drifting, level=torch.zeros(4)), R(2, 4), {}, "keeps state between calls, in level"),
        (module(lambda self, x: (x + 1, "done")), R(2, 4), {}, "result '1' is a str"),
    ],
)
def test_what_an_engine_would_get_wrong_is_refused(net, samples, settings, message):
    with pytest.raises(PipelineError, match=message):
        pipeline.optimize(net, samples, **settings)


def test_a_loss_of_torchscripts_that_is_not_known_is_found_by_unusual_inputs(monkeypatch):
    monkeypatch.setattr(assumptions.Audit, "read", lambda *_: None)
    with pytest.raises(PipelineError, match=r"lost a part of the model: where 'x' holds larger values"):
        pipeline.optimize(module(clamped, **GRU), SEQUENCES)


def test_torchscript_sums_repeated_indices():
    net = module(lambda self, x, slot: torch.zeros(9, 32).index_add(0, slot, self.rnn(x)[0][0]), **GRU)
    inputs = {"x": {"shape": [1, "time", 4]}, "slot": {"shape": ["time"]}}
    samples = [{"x": R(1, n, 4), "slot": torch.arange(n)} for n in (3, 6)]
    check(net, samples, [{"x": R(1, 4, 4), "slot": torch.tensor([1, 1, 3, 1])}], inputs=inputs)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_masked_write_and_an_identity_matrix_build_at_any_size(exporter):
    def forward(self, x):
        y = x @ x.transpose(1, 2) + torch.eye(x.shape[1])
        y[x[..., 0] > 0] = 0
        return y

    inputs = {"x": {"shape": [1, "time", 4]}}
    check(module(forward), [{"x": R(1, n, 4)} for n in (3, 6)], [{"x": R(1, 5, 4)}], inputs=inputs, exporter=exporter)


@pytest.mark.parametrize("result", ["padded", "last state"])
def test_packed_sequences_keep_their_padding_value_and_any_length(result):
    def forward(self, x, lengths):
        out, state = self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return nn.utils.rnn.pad_packed_sequence(out, True, -9.0, 8)[0] if result == "padded" else state[-1]

    def feed(*lengths):
        return {"x": R(len(lengths), max(lengths), 4), "lengths": torch.tensor(lengths)}

    samples = [feed(8, 8, 8)] if result == "padded" else [feed(8, 3, 5), feed(2, 4, 4), feed(12, 9, 1)]
    check(module(forward, **GRU), samples, [feed(3, 8, 1)])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_stacked_recurrent_layers_take_any_length(kind):
    net = module(lambda self, x: self.rnn(x)[0], rnn=kind(4, 8, 2, batch_first=True))
    check(net, SEQUENCES, [{"x": R(1, 1, 4)}, {"x": R(2, 13, 4)}], dims={"x_1": sizes(1, 16)}, precision="fp16")


def test_a_distributions_tensors_are_outputs():
    net = module(lambda self, x: (torch.distributions.Normal(x + 1, x.exp(), validate_args=False), x.sum(1)))
    assert list(pipeline.optimize(net, R(2, 4)).verdict.outputs) == ["output_0.loc", "output_0.scale", "output_1"]


class Tapped(nn.Module):
    def __init__(self, taps=None):
        super().__init__()
        self.body, self.taps = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), {} if taps is None else taps
        hook = (lambda _, __, out: self.taps.update(early=out)) if taps is None else tap_globally
        self.body[0].register_forward_hook(hook)

    def forward(self, x):
        return self.body(x) + self.taps["early"]


TAPS = {}


def tap_globally(_, __, out):
    TAPS.update(early=out)


def test_a_hook_follows_the_copy_and_one_that_cannot_is_caught_by_the_users_own_call():
    check(Tapped().eval(), R(4, 4), [{"x": R(3, 4)}])
    with torch.no_grad():
        (net := Tapped(TAPS))(R(1, 4))
    with pytest.raises(PipelineError, match="A copy of the model does not compute what the model does"):
        pipeline.optimize(net, R(4, 4))
    assert net.training


ADAPTED = """
import torch

class Adapted(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.extra, self.folded = torch.nn.Parameter(torch.zeros(4, 4)), False

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data += (-1 if mode else 1) * self.extra.data
            self.folded = not mode
        return super().train(mode)
"""


def test_an_adapter_that_folds_itself_in_gets_its_weights_first_and_the_users_own_is_left_unfolded():
    Path("adapted.py").write_text(ADAPTED)
    exec(ADAPTED, names := {})
    nn.init.normal_((net := names["Adapted"]()).extra)
    torch.save(net.state_dict(), "trained.pt")
    x, weight = R(4, 4), net.weight.detach().clone()
    results = (
        pipeline.optimize(net, x),
        pipeline.optimize("adapted.py:Adapted", x, framework="torch", weights="trained.pt"),
    )
    assert torch.equal(net.weight, weight) and not net.folded
    for result in results:
        with result.load(DEVICE) as engine:
            assert_close(engine({"input": x.numpy()})["output"], net.eval()(x).detach())


def test_a_stateful_keras_layer_is_refused_by_name():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input(batch_shape=(1, 5, 3)), keras.layers.GRU(8, stateful=True, name="memory")])
    with pytest.raises(PipelineError, match="stateful, in memory"):
        pipeline.optimize(model, normal(1, 5, 3))


def test_uint8_arithmetic_builds():
    body = "{ a = Sub(k, x) b = Mul(a, x) c = Max(b, k) y = Div(c, three) }"
    model = graph(f"(uint8[batch, 64] x) => (uint8[batch, 64] y) {body}", k=np.uint8(77), three=np.uint8(3))
    x = np.arange(256, dtype=np.uint8).reshape(4, 64)
    result = pipeline.optimize(model, x, precision="fp16")
    with result.load(DEVICE) as engine:
        assert result.status == GOOD and np.array_equal(engine({"x": x})["y"], np.maximum((77 - x) * x, 77) // 3)


def test_on_the_cpu_an_engines_graph_is_found_by_its_hash_or_said_to_be_gone(project, monkeypatch, tmp_path):
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path / "cache"))
    x = normal(8, 8)
    project.single("onnx", dense(), {"x": x}, {"precision": "fp16"})
    project.update()
    shutil.copytree(project.root / "artifacts/validate/e", "copied")
    with pytest.raises(EngineError, match=r"not kept with the engine.*dvc pull"):
        Engine.load("copied", "cpu")
    monkeypatch.chdir(project.root)
    with Engine.load(tmp_path / "copied", "cpu") as engine, Batcher(engine) as batcher:
        assert_close(batcher({"x": x[:1]})["y"], np.tanh(x[:1] @ normal(8, 4)))
        with pytest.raises(InputError, match="the engine takes"):
            engine({"x": normal(9, 8)})
    onnx.save(dense(normal(8, 4, seed=1)), "artifacts/precision/e/model.onnx")
    with pytest.raises(EngineError, match="not kept with the engine"):
        Engine.load(tmp_path / "copied", "cpu")


@pytest.mark.parametrize(
    "factor",
    [
        lambda x: 2 if x.shape[2] > 14 and x.shape[3] > x.shape[2] else 3,
        lambda x: 2 if x.shape[2] > 14 and x.shape[2] % 8 == 4 else 3,
        lambda x: 2 if x.shape[2] == 1 and x.shape[0] > 1 else 3,
    ],
)
def test_a_branch_behind_another_condition_is_found_too(factor):
    dims = {"h": sizes(1, 24), "w": sizes(1, 24)}
    with pytest.raises(ShapeError, match="branches on a size at test_sound_exports"):
        pipeline.optimize(module(lambda self, x: x * factor(x)), [{"x": R(2, 3, 12, 12)}], dims=dims, **IMAGES)


def test_a_python_number_reaches_the_model_as_one_and_may_be_ignored():
    net = module(lambda self, x, level: x + x * 2**-level)
    with pytest.raises(PipelineError, match=r"'level' .* acts otherwise as a tensor"):
        pipeline.optimize(net, [{"x": R(2, 4), "level": n} for n in (0, 1)])
    late = module(lambda self, x, level: x + x * 2 ** (1 - level))
    assert pipeline.optimize(late, [{"x": R(2, 4), "level": n} for n in (0, 1, 2)]).status == "failed"
    feeds = [{"x": R(2, 4), "index": n} for n in (0, 1)]
    check(module(lambda self, x, index: x + 1), feeds, feeds)


def test_state_in_a_dict_is_refused_and_a_check_that_only_raises_is_not():
    def peaked(self, x):
        self.seen["peak"] = torch.maximum(self.seen["peak"], x.sum())
        return x / self.seen["peak"]

    def checked(self, x):
        if x.isnan().any():
            raise ValueError("NaN")
        return self.rnn(x)[0]

    with pytest.raises(PipelineError, match=r"keeps state between calls, in seen\['peak'\]"):
        pipeline.optimize(module(peaked, seen={"peak": torch.ones(())}), R(2, 4))
    check(module(checked, **GRU), SEQUENCES, SEQUENCES)


def test_the_users_module_keeps_its_lists_and_may_be_made_in_inference_mode():
    with torch.inference_mode():
        head = nn.Linear(4, 4).half()

    def forward(self, x):
        self.last[0] = str(x.dtype)
        return self.head(x)

    net = module(forward, head=head, last=[1])
    assert pipeline.optimize(net, R(2, 4)).status == GOOD
    assert (net.last, head.weight.dtype) == ([1], torch.float16)
