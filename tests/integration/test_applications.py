"""`accelerate` and `attach`. With no GPU, an application's calls go to the graphs, by `device="cpu"`."""

import collections
import copy
import dataclasses
import functools
import pickle
import runpy
import shutil
import sys
import textwrap
import types
from time import sleep

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from support import DEVICE, GOOD, HAS_GPU, assert_close
from torch import nn

import pipeline
from integration.test_own_calls import MLP
from integration.test_tasks import TEXTS, saved
from pipeline.api import accelerating
from pipeline.apps import changes, fingerprint, judging, recording, warming
from pipeline.apps.module_engine import ModuleEngine
from pipeline.config.tolerances import Tolerances
from pipeline.errors import EngineError, PipelineError
from pipeline.runtime import Manifest

WHERE = "cuda" if HAS_GPU and torch.cuda.is_available() else "cpu"


@dataclasses.dataclass
class Denoised:
    sample: torch.Tensor
    note: str


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(16, 16), 0.5
        self.clip, self.options = None, types.SimpleNamespace(nested={"conversion_factor": 1})

    def forward(self, x, time, *, extra=None, mode="plain"):
        y = torch.tanh(self.inner(x)) * self.gain + time + extra["pair"][0]
        return Denoised(x + y * (1 if mode == "plain" else 2), mode)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(x) * (2 if x.sum().item() > 0 else 3)


class App:
    def __init__(self):
        torch.manual_seed(0)
        self.step, self.tools = Step().eval().to(WHERE), {"last": Branching().eval().to(WHERE)}

    def call(self, x, time=0.1, **options):
        return self.step(x, torch.tensor(time), extra={"pair": (x * 0.1, None)}, **options)

    def __call__(self, rows):
        x = torch.randn(rows, 16, device=WHERE)
        for time in (0.3, 0.2, 0.1):
            x = self.call(x, time).sample
        return self.tools["last"](x)


@torch.no_grad()
def run(app):
    return [app(rows) for rows in (2, 4)]


@pytest.fixture(autouse=True)
def whatever_the_speed(monkeypatch):
    """These modules are too small for their times to mean anything."""
    monkeypatch.setattr(accelerating, "_LEAST_SHARE", 0)
    monkeypatch.setattr(accelerating, "_LEAST_SPEEDUP", 0)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerating, "_LEAST_SHARE", 0)
        patch.setattr(accelerating, "_LEAST_SPEEDUP", 0)
        folder, app = tmp_path_factory.mktemp("app"), App()
        done = pipeline.accelerate(app, run, precision="fp16", output_dir=folder, dims={"batch": {"max": 6}})
    has_engine = "forward" in vars(app.step)
    done.undo()
    return folder, done, has_engine, app


@pytest.mark.engine_or_graph
def test_a_module_that_cannot_be_converted_leaves_engines_for_the_rest(engines):
    folder, done, has_engine, app = engines
    assert (done.status, has_engine, done.speedup is not None) == (GOOD, HAS_GPU, HAS_GPU)
    assert 0 < done.error < 0.02 and list(done.parts) == ["step", "tools.last.head"]
    assert list(done.left) == ["tools.last"] and "cannot be converted" in done.left["tools.last"]
    assert done.parts["step"].folder == folder / "step" and "forward" not in vars(app.step)
    assert [str(tensor) for tensor in Manifest.load(folder / "step").inputs] == [
        "x float32[batch, 16]",
        "time float32[]",
        "extra_pair_0 float32[batch, 16]",
    ]


@pytest.mark.engine_or_graph
def test_an_attached_application_is_as_it_was_but_for_its_speed(engines):
    app, wanted = App(), recording.timed(App(), run)[0]
    state = copy.deepcopy(app.step.state_dict())
    with pipeline.attach(app, engines[0], DEVICE) as attached, torch.no_grad():
        for got, want in zip(recording.timed(app, run)[0], wanted, strict=True):
            assert (got.dtype, got.device) == (want.dtype, want.device)
            assert_close(got.cpu(), want.cpu(), 0.02)
        result = app.call(torch.ones(6, 16, device=WHERE))
        assert (type(result), result.note, type(app.step)) == (Denoised, "plain", Step)
        assert attached.calls == {"step": {"engine": 7, "pytorch": 0}, "tools.last.head": {"engine": 2, "pytorch": 0}}
        torch.testing.assert_close(app.step.state_dict(), state, rtol=0, atol=0)
        for twin in (copy.deepcopy(app), pickle.loads(pickle.dumps(app))):
            twin.step.gain = 0
            assert_close(twin.call(torch.zeros(2, 16, device=WHERE)).sample.cpu(), torch.full((2, 16), 0.1))
        with pytest.raises(EngineError, match="has an engine already"):
            pipeline.attach(app, engines[0], DEVICE)
    assert "forward" not in vars(app.step)


def test_a_class_of_the_result_is_found_under_another_name_of_its_file(engines, monkeypatch):
    monkeypatch.setitem(sys.modules, "served", sys.modules[__name__])
    monkeypatch.setattr(Denoised, "__module__", "served")
    monkeypatch.delitem(sys.modules, __name__)
    with pipeline.attach(app := App(), engines[0], DEVICE) as attached:
        run(app)
    assert attached.calls["step"] == {"engine": 6, "pytorch": 0}


def test_an_idle_call_of_to_or_eval_walks_the_layers_once_and_all_others_do_each_time(engines, monkeypatch):
    walks, step = [], (app := App()).step
    for name in ("train", "_apply"):
        real = getattr(nn.Linear, name)
        monkeypatch.setattr(nn.Linear, name, lambda *call, real=real: walks.append(call) or real(*call))
    with pipeline.attach(app, engines[0], DEVICE):
        assert all(step.to(WHERE).eval() is step for _ in range(3)) and len(walks) == 2
        assert copy.deepcopy(step).train().inner.training and not step.inner.training
        assert step.train().inner.training and not step.eval().inner.training
        assert step.to(torch.float64).inner.weight.dtype == torch.float64
    assert not {"to", "train"} & vars(step).keys()


def with_a_lora(app):
    class Lora(nn.Module):
        def forward(self, x):
            return self.base(x) + x

    lora = Lora().eval()
    lora.base, app.step.inner = app.step.inner, lora


def with_a_merged_lora(app):
    with_a_lora(app)
    app.step.inner.base.weight.data += 1
    app.step.inner = app.step.inner.base


FALLBACKS = {
    "constants": lambda app, x: (x, {"mode": "double"}),
    "the engine takes x": lambda app, x: (torch.cat([x] * 4), {}),
    "gradients": lambda app, x: torch.set_grad_enabled(True) and None,
    "its mode": lambda app, x: app.step.train() and None,
    "its hooks": lambda app, x: app.step.inner.register_forward_hook(lambda *call: call[2] * 2) and None,
    "its layers": lambda app, x: with_a_lora(app),
    "its attributes": lambda app, x: setattr(app.step, "gain", 2.0),
    "attributes have": lambda app, x: app.step.options.nested.update(conversion_factor=2),
    "weights have changed": lambda app, x: with_a_merged_lora(app),
    "its dtypes": lambda app, x: torch.set_autocast_enabled("cpu", True),
    "its weights": lambda app, x: app.step.inner.weight.mul_(2).tolist() and None,
    "weights have": lambda app, x: setattr(app.step.inner.bias, "data", x[0] + 1),
}


@pytest.mark.engine_or_graph
@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_call_that_no_engine_was_validated_for_runs_in_pytorch(engines, reason, capsys):
    app, plain, x = App(), App(), torch.ones(2, 16, device=WHERE)
    with pipeline.attach(app, engines[0], DEVICE) as attached:
        results = []
        for own in (app, plain):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                given, options = FALLBACKS[reason](own, x) or (x, {})
                results.append([own.call(given, **options).sample for _ in range(2)])
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert attached.calls["step"] == {"engine": 0, "pytorch": 2}
    (told,) = capsys.readouterr().err.splitlines()
    assert "'step' runs in PyTorch" in told and reason in told


def test_attach_refuses_other_weights_attributes_and_code(engines, monkeypatch):
    def refused(app, message):
        with pytest.raises(EngineError, match=message):
            pipeline.attach(app, engines[0], DEVICE)
        assert "forward" not in vars(app.step)

    (app := App()).tools["last"].head.weight.data[0, 0] += 0.01
    refused(app, "'tools.last.head' with other weights")
    (app := App()).step.gain = 0.6
    refused(app, "other `gain`")
    (app := App()).step.clip = 0.01
    refused(app, "other `clip`")
    (app := App()).step.options.nested["conversion_factor"] = 3
    refused(app, "other `options`")
    (app := App()).step.inner.forward = functools.partial(torch.add, 1)
    refused(app, "other `forward`")
    del (app := App()).tools["last"]
    refused(app, "is for another application")
    with pytest.raises(PipelineError, match="of another application"):
        pipeline.accelerate(app, run, output_dir=engines[0])
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        refused(App(), "has a hook on 'inner'")
    monkeypatch.setattr(Step, "forward", lambda self, x, time, **_: x)
    refused(App(), "other code")


@pytest.mark.engine_or_graph
def test_awkward_modules_and_callers_get_what_engines_they_can(monkeypatch):
    monkeypatch.setenv("TRT_PIPELINE_CACHE_LIMIT", "0")
    with pytest.warns(FutureWarning):
        app = {"normed": nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8))), "exact": nn.Linear(8, 8)}
    app["scripted"] = torch.jit.script(nn.Linear(8, 8))
    app = {name: module.eval().to(WHERE) for name, module in app.items()}

    def call(app):
        x = torch.randn(4, 8, device=WHERE)
        assert torch.equal(app["exact"](x), nn.functional.linear(x, *app["exact"].parameters()))
        yield app["scripted"](app["normed"](x))

    with torch.inference_mode():
        done = pipeline.accelerate(app, call, precision="fp16")
    done.undo()
    assert list(done.parts) == ["normed"] and "TorchScript" in done.left["scripted"] and "inf" in done.left["exact"]


class Remembering(nn.Linear):
    gain = 1

    def forward(self, x, gain=None):
        if gain:
            self.gain = gain
        return super().forward(x) * self.gain


@pytest.mark.engine_or_graph
def test_state_that_a_call_in_pytorch_leaves_is_a_change(tmp_path):
    app, x = Remembering(8, 8).eval().requires_grad_(False).to(WHERE), torch.ones(2, 8, device=WHERE)
    pipeline.accelerate(app, lambda app: app(x), output_dir=tmp_path).undo()
    with pipeline.attach(app, tmp_path, DEVICE) as attached:
        app(x)
        assert torch.equal(app(x, gain=3), app(x)) and attached.calls["self"] == {"engine": 1, "pytorch": 2}


class Loop(nn.Module):
    """Each step doubles the error of those before it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.chaotic = nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16))
        nn.init.orthogonal_(self.chaotic[0].weight, 3)

    @torch.no_grad()
    def sample(self):
        x = torch.randn(4, 16, device=WHERE)
        for _ in range(11):
            x = self.chaotic(x).sin()
        return {"x": self.first(x), "name": "loop"}


@pytest.mark.engine_or_graph
def test_a_part_whose_errors_add_up_is_given_back_unless_the_users_measure_allows_them(tmp_path):
    app, settings = Loop().eval().to(WHERE), {"precision": "fp16", "output_dir": tmp_path}
    spread = {"metric": lambda result: -abs(result["x"].std().item() - 0.4), "max_metric_drop": 0.5}
    done = pipeline.accelerate(app, Loop.sample, validate=spread, **settings)
    done.undo()
    assert (list(done.parts), done.status) == (["first", "chaotic"], GOOD)
    done = pipeline.accelerate(app, Loop.sample, **settings)
    done.undo()
    assert list(done.parts) == [path.name for path in tmp_path.iterdir()] == ["first"] and done.error < 0.02
    assert "the application has error" in done.left["chaotic"] and "at result.x." in done.left["chaotic"]
    refusing = {"compare": lambda result, before: torch.equal(result["x"], before["x"])}
    assert pipeline.accelerate(app, Loop.sample, validate=refusing, **settings).status == "skipped"
    with pytest.raises(EngineError, match="holds no engines"):
        pipeline.attach(app, tmp_path, DEVICE)


@pytest.mark.gpu
def test_a_model_in_half_precision_stays_on_the_gpu_and_on_the_callers_stream():
    app, x = nn.Sequential(nn.Linear(64, 64), nn.GELU()).eval().half().cuda(), torch.randn(8, 64).half().cuda()
    with torch.no_grad():
        wanted, done = app(x * 2), pipeline.accelerate(app, lambda app: app(x), precision="fp16")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # so that an engine on another stream would read its input too early
            got = app(x * 2)
            assert_close(got.float().cpu(), wanted.float().cpu(), 0.02)
    assert (got.dtype, got.device, done.calls) == (x.dtype, x.device, {"self": {"engine": 1, "pytorch": 0}})
    done.undo()


@pytest.mark.gpu
def test_an_engine_that_is_slower_is_not_kept(monkeypatch):
    monkeypatch.setattr(accelerating, "_LEAST_SPEEDUP", 1)
    start = ModuleEngine.start  # on a busy GPU, waiting for it would hide an engine's small overhead
    monkeypatch.setattr(ModuleEngine, "start", lambda *given: sleep(0.02) or start(*given))
    app, x = nn.Sequential(nn.ReLU()).eval(), torch.randn(2, 2, device=WHERE)
    done = pipeline.accelerate(app, lambda app: [app(x) for _ in range(50)])
    assert done.status == "skipped" and "as long as PyTorch" in done.left["self"] and "forward" not in vars(app)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda app: app.step.train(), "training mode"),
        (lambda app: app.step.inner.register_forward_hook(lambda *_: None), "'inner' has a hook"),
        (
            lambda app: app.step.register_forward_pre_hook(lambda own, given: setattr(own, "last", given[0])),
            "attributes",
        ),
    ],
)
def test_a_module_that_an_engine_could_not_stand_for_is_not_recorded(change, reason):
    change(app := App())
    found = recording.record(app, run, {"step": app.step})["step"]
    assert not found.calls and reason in found.fault


def test_a_layer_under_weight_norm_is_watched_but_for_the_weight_that_it_computes():
    with pytest.warns(FutureWarning):
        layer = nn.utils.weight_norm(nn.Conv1d(1, 1, 1)).eval()
    watch = changes.Watch(layer)
    layer(torch.ones(1, 4))
    assert watch.change() is None
    layer.stride = (2,)
    assert "attributes" in watch.change()


@dataclasses.dataclass(slots=True)
class Slotted:
    temperature: float = 1.0


OFFSETS, FEATURES = {"logits": 0.0}, []


def shifted(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return forward(self, x) + OFFSETS["logits"]

    return wrapper


class Gain:
    factor = 1.0

    def apply(self, x):
        return x * self.factor


class Steered(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.unregistered, self.array, self.options = [nn.Linear(4, 4)], np.ones(4, np.float32), Slotted()
        self.history, self.cache_scale = collections.deque([1.0]), 1.0
        self.last, self.first = Gain().apply, nn.Linear(4, 4).forward

    def predict(self, x):
        FEATURES.append(x)
        return self(x)

    @torch.no_grad()
    @shifted
    def forward(self, x):
        gain = self.scale * self.history[-1] * self.cache_scale / self.options.temperature
        return self.last(self.unregistered[0](self.first(x)) * torch.from_numpy(self.array) * gain)


@pytest.mark.parametrize(
    "change",
    [
        lambda own, _: nn.init.zeros_(own.unregistered[0].weight),
        lambda own, _: nn.init.zeros_(own.first.__self__.weight),
        lambda own, _: own.array.fill(3),
        lambda own, _: setattr(own.options, "temperature", 3.0),
        lambda own, _: own.history.append(3.0),
        lambda own, _: setattr(own, "cache_scale", 3.0),
        lambda own, _: setattr(own.last.__self__, "factor", 3.0),
        lambda _, patch: patch.setattr(Steered, "scale", 3.0),
        lambda _, patch: patch.setitem(OFFSETS, "logits", 3.0),
        lambda _, patch: patch.setitem(globals(), "OFFSETS", {"logits": 3.0}),
    ],
)
def test_a_change_is_noticed_wherever_the_module_holds_the_value(change, monkeypatch):
    module = Steered().eval()
    watch, built_from = changes.Watch(module), fingerprint.of(module)
    monkeypatch.setitem(globals(), "history", "a global with the name of an attribute")
    copy.deepcopy(module).predict(torch.ones(4))
    assert not (watch.change() or fingerprint.differences(built_from, fingerprint.of(Steered())))
    change(module, monkeypatch)
    assert watch.change() and fingerprint.differences(built_from, fingerprint.of(module))


def test_a_module_that_writes_to_a_global_is_not_recorded():
    class Collecting(nn.ReLU):
        def forward(self, x):
            FEATURES.append(x)
            return super().forward(x)

    found = recording.record(app := Collecting().eval(), lambda app: app(torch.ones(2)), {"self": app})["self"]
    assert not found.calls and "globals" in found.fault


@pytest.mark.parametrize("form", [lambda y: (y * 30000).short(), torch.fft.rfft, Slotted])
def test_sound_is_judged_by_its_relative_error_also_in_a_result_that_refers_to_itself(form):
    def result(gain):
        found = types.SimpleNamespace(sound=form(torch.linspace(0, 9, 64).sin() * gain))
        found.owner = found
        return found

    judge = judging.Judge(result(1), Tolerances().with_defaults("fp16"), {})
    assert 0 < judge(result(0.999)) < judge.limit < judge(result(0.9))


@pytest.mark.parametrize("form", [lambda box, score: {"box": box, "score": score}, lambda box, score: [*box, score]])
def test_a_score_is_judged_beside_the_other_scores_and_not_beside_larger_numbers(form):
    def result(*scores):
        return [form([300.0, 200.0, 400.0, 500.0], score) for score in scores]

    judge = judging.Judge(result(0.9, 0.8, 0.001), Tolerances().with_defaults("fp16"), {})
    assert judge(result(0.9, 0.8, 0.002)) < judge.limit < judge(result(0.9, 0.7, 0.001))


@pytest.mark.parametrize(
    ("want", "got", "passes"),
    [
        ({"a": 0.6, "b": 0.101, "c": 0.1}, {"a": 0.6, "c": 0.101, "b": 0.1}, True),
        ({"a": 0.6, "b": 0.2, "c": 0.1}, {"a": 0.6, "b": 0.2, "d": 0.101}, True),
        ({"a": 0.6, "b": 0.2, "c": 0.1}, {"a": 0.6, "c": 0.2, "b": 0.1}, False),
        ({"a": 0.6, "b": 0.2, "c": 0.1}, {"d": 0.6, "b": 0.2, "c": 0.1}, False),
        ({"a": 0.6, "b": 0.2, "c": 0.1}, {"a": 0.6, "b": 0.25, "c": 0.1}, False),
        ({"a": 0.6, "b": 0.2, "c": 0.1}, {"a": 0.6, "b": 0.2}, False),
        ({"a": 0.3, "b": 0.3, "c": 0.3}, {"d": 0.3, "e": 0.3, "f": 0.3}, False),
        ({"a": 0.1, "b": 0.6}, {"b": 0.6, "a": 0.1}, False),
        ({"a": 0.999, "b": 0.998, "c": 0.997}, {"a": 0.999, "b": 0.998, "d": 0.997}, False),
        ({"a": 0.9}, {"b": 0.9}, False),
        ({"a": 0.9}, {"a": float("nan")}, False),
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        lambda own: [{"label": label, "score": score} for label, score in own.items()],
        lambda own: {"sequence": "a text", "labels": list(own), "scores": list(own.values())},
    ],
)
def test_only_answers_that_nearly_tie_may_change_places_in_a_ranking(want, got, passes, form):
    judge = judging.Judge(form(want), Tolerances().with_defaults("fp16"), {})
    assert (judge(form(got)) <= judge.limit) == passes


@pytest.mark.parametrize(
    ("want", "got"),
    [
        ((["yes", "no"], [0.9998, 0.9991]), (["no", "yes"], [0.9998, 0.9991])),
        (([3, 7, 9], [0.99, 0.95, 0.9]), ([3, 7, 5], [0.99, 0.95, 0.9])),
        ((["price", "risk", "churn"], [1000.0, 0.3, 0.2]), (["price", "risk", "churn"], [1000.0, 0.9, 0.7])),
    ],
)
def test_lists_with_a_label_and_a_score_for_each_input_are_no_ranking(want, got):
    want, got = ({"labels": labels, "scores": scores} for labels, scores in (want, got))
    judge = judging.Judge(want, Tolerances().with_defaults("fp16"), {})
    assert judge(want) < judge.limit < judge(got)


@pytest.mark.parametrize("form", [dict, list, lambda rows: [{"name": name, "value": value} for name, value in rows]])
def test_a_named_number_is_not_hidden_by_larger_ones_beside_it(form):
    def result(risk):
        return form([*((f"price {n}", 1000.0 + n) for n in range(9)), ("risk", risk)])

    judge = judging.Judge(result(0.3), Tolerances().with_defaults("fp16"), {})
    assert judge(result(0.301)) < judge.limit < judge(result(0.4))


def test_a_box_in_whole_pixels_may_round_the_other_way_and_an_id_may_not():
    def result(left, number=700):
        return {"box": {"xmin": left, "ymin": 80, "xmax": 300, "ymax": 200}, "id": number}

    judge = judging.Judge(result(40), Tolerances().with_defaults("fp16"), {})
    assert judge(result(41)) < judge.limit < min(judge(result(60)), judge(result(40, 701)))


def test_the_samples_of_a_long_run_are_bounded_and_spread_and_all_shapes_count():
    app = nn.ReLU().eval()
    found = recording.record(app, lambda app: [app(torch.full((1 + n % 7,), n)) for n in range(1000)], {"self": app})
    firsts = [sample["input"][0] for sample in found["self"].calls[0].samples]
    assert 16 <= len(firsts) <= 32 and firsts[-1] > 900 and len(found["self"].calls[0].shapes) == 7


@pytest.mark.parametrize(
    ("app", "call", "settings", "message"),
    [
        (object, run, {}, "holds no torch.nn.Module"),
        (App, lambda app: None, {}, "run: it returns nothing to compare"),
        (App, lambda app: torch.rand(3, generator=torch.Generator().manual_seed(torch.seed())), {}, "the same seeds"),
        (App, lambda app: 1 / 0, {}, "`run` failed with ZeroDivisionError"),
        (App, run, {"validate": {"compare": lambda *_: None}}, "it returned None. Return a number"),
        (App, run, {"precison": "fp16"}, "Did you mean 'precision'"),
        (App, run, {"validate": {"min_agreement": 1}}, "validate.min_agreement: an application takes only"),
    ],
)
def test_a_mistake_is_refused_before_any_work(app, call, settings, message):
    with pytest.raises(PipelineError, match=message):
        pipeline.accelerate(app(), call, **settings)


@pytest.mark.engine_or_graph
def test_a_sentence_transformer_is_one_part(project):
    saved(project, transformers.BertModel, **MLP)
    app = SentenceTransformer(str(project.root / "models/net"), device=WHERE)
    wanted = app.encode("the dog sat")
    done = pipeline.accelerate(app, lambda app: [app.encode(text) for text in TEXTS], output_dir=project.root / "e")
    done.undo()
    with pipeline.attach(app, project.root / "e", DEVICE) as attached:
        assert_close(app.encode("the dog sat"), wanted)
        assert attached.calls == {"self": {"engine": 1, "pytorch": 0}}


@pytest.mark.engine_or_graph
def test_a_decoder_fills_its_callers_cache(tmp_path, capsys):
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    app = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    app.eval().to(WHERE)

    def translate(app):
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        return [app.generate(torch.arange(2, n, device=WHERE)[None], **options).logits for n in (6, 9)]

    wanted, done = translate(app), pipeline.accelerate(app, translate, output_dir=tmp_path)
    done.undo()
    assert "is constant" not in capsys.readouterr().err
    app.generation_config._original_object_hash += 1  # as in another process
    with pipeline.attach(app, tmp_path, DEVICE) as attached:
        decoder = attached.engines[tmp_path / "self"].engine
        graphs, feeds = decoder.graph_count, warming.untuned_feeds(decoder.manifest)
        assert_close(torch.cat(translate(app)[1]).cpu(), torch.cat(wanted[1]).cpu())
        assert attached.calls == {"encoder": {"engine": 2, "pytorch": 0}, "self": {"engine": 12, "pytorch": 0}}
        tuned = sum(profile.exact for profile in decoder.manifest.profiles)
        assert len(feeds) + tuned == 4 * 5  # the lengths of the source, and those of the cache
        assert decoder.graph_count == graphs == 4 * 5 * HAS_GPU


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(8, 8)

    def forward(self, x, step):
        return x + self.body(x) / (step + 1)


def stepped(steps):
    return torch.no_grad()(lambda app: [app(torch.ones(2, 8, device=WHERE), step) for step in steps])


@pytest.mark.engine_or_graph
@pytest.mark.parametrize(
    ("steps", "calls"),
    [
        ([0, 1, 1, 2, 2, 2], {"self": {"engine": 5, "pytorch": 1}}),
        (range(5), {"body": {"engine": 5, "pytorch": 0}}),
        (range(20), {"body": {"engine": 20, "pytorch": 0}}),
    ],
)
def test_a_module_gets_engines_for_two_signatures_or_else_its_children_get_them(tmp_path, steps, calls):
    wanted = stepped(steps)(app := Stepping().eval().to(WHERE))
    done = pipeline.accelerate(app, stepped(steps), output_dir=tmp_path)
    done.undo()
    assert list(done.parts) == list(calls)
    assert done.left == ({} if "self" in calls else {"self": "its Python arguments change from call to call."})
    with pipeline.attach(app, tmp_path, DEVICE) as attached:
        assert_close(torch.cat(stepped(steps)(app)).cpu(), torch.cat(wanted).cpu())
        assert attached.calls == calls


@pytest.mark.engine_or_graph
def test_a_second_engine_is_checked_on_its_own_and_is_removed_once_it_is_no_part(tmp_path):
    app = Stepping().eval().to(WHERE)
    pipeline.accelerate(app, stepped([0, 0, 1]), precision="fp16", output_dir=tmp_path).undo()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["self", "self.signature-2"]
    shutil.copytree(tmp_path / "self", tmp_path / "twin")
    with pytest.raises(EngineError, match="twin are for the same calls of 'self'"):
        pipeline.attach(app, tmp_path, DEVICE)
    exact = {"compare": lambda result, before: torch.equal(result[2], before[2])}
    done = pipeline.accelerate(app, stepped([0, 0, 1]), precision="fp16", output_dir=tmp_path, validate=exact)
    done.undo()
    assert (list(done.parts), list(done.left)) == (["self"], ["self#2"])
    assert [path.name for path in tmp_path.iterdir()] == ["self"]


@pytest.mark.engine_or_graph
def test_modules_with_equal_weights_each_get_an_engine():
    app = [Stepping().eval().to(WHERE) for _ in range(2)]
    done = pipeline.accelerate(app, lambda app: list(map(stepped([0]), app)))
    done.undo()
    assert [Manifest.load(own.folder).call["module"] for own in done.parts.values()] == ["0", "1"]


APPLICATION = """
import torch

class App:
    def __init__(self):
        torch.manual_seed(0)
        self.nets = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).eval() for _ in range(2)]

def build():
    return App()

@torch.no_grad()
def run(app):
    found = [app.nets[1](app.nets[0](torch.randn(rows, 8)) * 2) for rows in (1, 3)]
    return found, app.nets[0](torch.randn(2, 2, 8))
"""


NESTED = """
import torch

class Block(torch.nn.Linear):
    def forward(self, x, step):
        return x + super().forward(x) / (step + 1)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.dropout = Block(8, 8), torch.nn.Dropout()

    def forward(self, x):
        return self.block(self.block(x, 1), 1)

def build():
    torch.manual_seed(0)
    return Net().eval()

@torch.no_grad()
def run(app):
    return [app.block(app.dropout(app(torch.randn(rows, 8))), 0) for rows in (1, 3)]
"""


@pytest.mark.engine_or_graph
def test_a_project_takes_only_the_direct_calls_of_a_module_that_another_part_calls_too(project):
    project.write("models/app.py", NESTED)
    own = runpy.run_path(str(project.root / "models/app.py"))
    done = pipeline.accelerate(own["build"](), own["run"])
    done.undo()
    assert done.left == {"dropout": "it returns no new tensor."}
    project.params.write_text(done.entry(), encoding="utf-8")
    assert project.entry("app/block")["hashes"]["onnx"] == done.parts["block"].verdict.hashes["onnx"]
    with pipeline.attach(app := own["build"](), project.root / "artifacts/validate/app", DEVICE) as attached:
        own["run"](app)
        assert attached.calls == {name: {"engine": 2, "pytorch": 0} for name in ("self", "block")}
    project.params.write_text(done.entry().replace("[self]", "[slef]"), encoding="utf-8")
    with pytest.raises(PipelineError, match=r"(?s)except_inside.*no module 'slef'"):
        project.update()


@pytest.mark.engine_or_graph
def test_a_project_builds_the_same_engines_from_the_printed_entry(project):
    project.write("models/app.py", APPLICATION)
    exec(textwrap.dedent(APPLICATION), own := {})
    done = pipeline.accelerate(own["build"](), own["run"], precision="fp16", dims={"batch": {"max": 5}})
    done.undo()
    project.params.write_text(done.entry(), encoding="utf-8")
    for path, part in done.parts.items():
        entry = project.entry(f"app/{path}")
        assert (entry["status"], entry["hashes"]["onnx"]) == (GOOD, part.verdict.hashes["onnx"])
    with pipeline.attach(app := own["build"](), project.root / "artifacts/validate/app", DEVICE) as attached:
        own["run"](app)
        assert attached.calls == {"nets.0": {"engine": 3, "pytorch": 0}, "nets.1": {"engine": 2, "pytorch": 0}}
    project.write("models/app.py", APPLICATION.replace("* 2", "* 3"))
    assert "reference@app/nets.1" in project.update()
    project.params.write_text(done.entry().replace("module: nets.1", "module: nets.1#2"), encoding="utf-8")
    with pytest.raises(PipelineError, match=r"params.yaml:\d+.*'nets.1' with no second signature"):
        project.update()
    project.params.write_text(done.entry().replace("module: nets.1", "module: nets.2"), encoding="utf-8")
    with pytest.raises(PipelineError, match=r"params.yaml:\d+.*no module 'nets.2'"):
        project.update()
