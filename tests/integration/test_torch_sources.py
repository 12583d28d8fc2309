import argparse
import runpy

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_close, normal

from pipeline.errors import PipelineError
from pipeline.graph import cpu
from pipeline.sources.torch.substitutes import Substituting

NET = """
import torch
from torch import nn

def build(width=4):
    return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Tanh())
"""
X = normal(6, 8)


@pytest.fixture
def trained(project):
    """A model whose weights differ from those that its function draws."""
    torch.manual_seed(123)
    model = runpy.run_path(project.write("models/net.py", NET))["build"](width=5)
    model(torch.from_numpy(X) * 3 + 1)
    return model.eval()


def run(model, *arrays):
    return model(*map(torch.from_numpy, arrays)).detach().numpy()


def forward(project, signature, body, prelude=""):
    text = (
        f"import torch\n{prelude}\nclass Net(torch.nn.Module):\n    def forward(self, {signature}):\n        {body}\n"
    )
    project.write("models/net.py", text)
    return "models/net.py:Net"


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


CHECKPOINTS = {
    "state dict": lambda m: m.state_dict(),
    "state_dict key": lambda m: {"state_dict": prefixed("model.", m), "best": np.float64(0.9)},
    "model key": lambda m: {"model": m.state_dict(), "epoch": 3, "args": argparse.Namespace(lr=0.1)},
    "DataParallel": lambda m: prefixed("module.", m),
    "compiled": lambda m: prefixed("_orig_mod.module.", m),
}


@pytest.mark.parametrize("form", [*CHECKPOINTS, "safetensors"])
@pytest.mark.engine_or_graph
def test_weights_load_from_each_form_and_train_mode_is_switched_off(project, trained, form):
    weights = "models/w.safetensors" if form == "safetensors" else "models/w.pt"
    if form == "safetensors":
        safetensors.torch.save_file(trained.state_dict(), project.root / weights)
    else:
        torch.save(CHECKPOINTS[form](trained), project.root / weights)
    project.single("torch", "models/net.py:build", {"x": X}, args={"width": 5}, weights=weights)
    project.expect({"x": X}, output=run(trained, X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.bias"), "1 missing: 0.bias"),
        (lambda state: state.update(head=torch.ones(1)), "1 not in the model: head"),
        (lambda state: state.update({"0.bias": torch.ones(9)}), r"1 of another shape: 0.bias \[9\] for \[5\]"),
    ],
)
def test_weights_load_strictly(project, trained, change, message):
    change(state := trained.state_dict())
    torch.save(state, project.root / "models/w.pt")
    project.single("torch", "models/net.py:build", {"x": X}, args=[5], weights="models/w.pt")
    with pytest.raises(PipelineError, match=rf"(?s)params.yaml:\d+: models.m.weights: .*{message}"):
        project.update()


def test_a_checkpoint_cannot_run_code(project, trained, tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": trained.state_dict(), "extra": Planted()}, project.root / "models/w.pt")
    project.single("torch", "models/net.py:build", {"x": X}, args=[5], weights="models/w.pt")
    with pytest.raises(PipelineError, match="could run code"):
        project.update()
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_as_the_source_says_what_to_do(project, trained):
    torch.save(trained.state_dict(), project.root / "models/w.pt")
    project.single("torch", "models/w.pt", {"x": X})
    with pytest.raises(PipelineError, match=r"add `weights: models/w\.pt`"):
        project.update()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.engine_or_graph
def test_a_torchscript_file_saved_in_train_mode(project, trained):
    torch.jit.script(trained.train()).save(project.root / "models/m.pt")
    project.single("torch", "models/m.pt", {"x": X})
    assert project.expect({"x": X}, output=run(trained.eval(), X))["exporter"] == "torchscript"


@pytest.mark.engine_or_graph
def test_a_pt2_export_with_a_keyword_input(project):
    class Gated(torch.nn.Linear):
        def forward(self, x, *, gate):
            return {"gated": super().forward(x) * gate}

    model, feed = Gated(8, 8), {"gate": normal(6, 8, seed=1), "x": X}
    x, gate, batch = torch.from_numpy(X), torch.from_numpy(feed["gate"]), {0: torch.export.Dim("rows")}
    program = torch.export.export(model, (x,), {"gate": gate}, dynamic_shapes={"x": batch, "gate": batch})
    torch.export.save(program, project.root / "models/m.pt2")
    project.single("torch", "models/m.pt2", feed)
    project.expect(feed, gated=model(x, gate=gate)["gated"].detach())


@pytest.mark.parametrize(("exporter", "opset"), [("dynamo", 20), ("torchscript", 15)])
@pytest.mark.engine_or_graph
def test_keyword_inputs_and_nested_outputs_with_each_exporter(project, exporter, opset):
    source = forward(project, "a, unused=None, *, b", "return {'gap': a - b, 'parts': (a * 2, None, b)}")
    feed = {"b": normal(6, 8, seed=1), "a": X}
    project.single("torch", source, feed, exporter=exporter, opset=opset)
    entry = project.expect(feed, **{"gap": X - feed["b"], "parts.0": X * 2, "parts.2": feed["b"]})
    assert (entry["exporter"], entry["opset"]) == (exporter, opset)


@pytest.mark.parametrize(
    ("outputs", "wanted"),
    [
        ([], {"output_0": -X, "output_1": X * 2}),
        (["output_1"], {"output_1": X * 2}),
        (["b", "a"], {"b": -X, "a": X * 2}),
    ],
)
@pytest.mark.engine_or_graph
def test_tuple_outputs_are_numbered_chosen_or_named(project, outputs, wanted):
    project.single("torch", forward(project, "x", "return -x, x * 2"), {"x": X}, outputs=outputs)
    project.expect({"x": X}, **wanted)


@pytest.mark.engine_or_graph
def test_inputs_that_match_no_parameter_need_a_stated_order(project):
    source, feed = forward(project, "a, b", "return a - b"), {"right": normal(6, 8, seed=1), "left": X}
    project.single("torch", source, feed)
    with pytest.raises(PipelineError, match=r"forward takes \(a, b\)"):
        project.update()
    project.single("torch", source, feed, inputs={"left": {}, "right": {}})
    project.expect(feed, output=X - feed["right"])


@pytest.mark.engine_or_graph
def test_a_hugging_face_model_with_batch_and_sequence_shared_between_inputs(project):
    text = """
        import numpy as np, torch, transformers
        def build():
            torch.manual_seed(5)
            sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
            return transformers.BertModel(transformers.BertConfig(vocab_size=50, initializer_range=0.3, **sizes))
        def samples(shapes=((3, 5), (2, 12), (4, 12))):
            for rows, length in shapes:
                ids = np.random.default_rng(length).integers(1, 50, (rows, length))
                yield {"input_ids": ids, "attention_mask": (np.arange(length) < length - np.arange(rows)[:, None]) * 1}
    """
    module = runpy.run_path(project.write("models/bert.py", text))
    project.single("torch", "models/bert.py:build", data="models/bert.py:samples", engine={"precision": "fp16"})
    feed = next(module["samples"]([(3, 7)]))
    with torch.no_grad():
        wanted = module["build"]().eval()(**{name: torch.from_numpy(array) for name, array in feed.items()})
    project.expect(feed, limit=1e-2, **wanted)
    ids, mask = project.manifest().inputs
    assert ids.shape == mask.shape == ("batch", "input_ids_1")
    assert str(project.manifest().dims["input_ids_1"]) == "5 to 12"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.engine_or_graph
def test_auto_falls_back_to_torchscript_and_says_so(project, capsys):
    body = "return x.new_tensor(numpy.frombuffer(bytes(torch.ones(1).numpy().data), 'f4').copy()) * x * 2"
    project.single("torch", forward(project, "x", body, prelude="import numpy"), {"x": X})
    assert project.expect({"x": X}, output=X * 2)["exporter"] == "torchscript"
    assert "The torchscript exporter is used instead" in capsys.readouterr().err


@pytest.mark.engine_or_graph
def test_a_branch_on_the_data_is_frozen_only_if_the_user_says_so(project):
    source = forward(project, "x", "return x / 255 if x.abs().max() > 10 else x * 2")
    project.single("torch", source, {"x": X})
    with pytest.raises(PipelineError, match=r"branches on its data at net\.py:5"):
        project.update()
    project.single("torch", source, {"x": X}, exporter="torchscript")
    assert "net.py:5" in project.expect({"x": X}, output=X * 2)["warnings"][0]


def test_a_time_major_rnn_with_a_dynamic_length(project):
    text = "import torch\ndef build():\n    torch.manual_seed(1)\n    return torch.nn.GRU(5, 4)"
    model, x = runpy.run_path(project.write("models/net.py", text))["build"](), normal(9, 2, 5)
    settings = {"inputs": {"input": {"shape": ["time", "batch", 5]}}, "dims": {"time": {"min": 2, "max": 9}}}
    project.single("torch", "models/net.py:build", {"input": normal(7, 3, 5)}, outputs=["output_0"], **settings)
    project.update("simplify")
    outputs = cpu.Runner(project.root / "artifacts/simplify/m/model.onnx")({"input": x})
    assert_close(outputs["output_0"], model(torch.from_numpy(x))[0].detach())


@pytest.mark.engine_or_graph
def test_a_forward_that_takes_one_dict(project):
    feed = {"b": normal(6, 8, seed=1), "a": X}
    project.single("torch", forward(project, "batch", "return batch['a'] - batch['b']"), feed)
    project.expect(feed, output=X - feed["b"])


def test_a_squeeze_that_drops_a_batch_of_one_is_named(project):
    source = forward(project, "x", "return x[..., None].squeeze()")
    project.single("torch", source, {"x": X})
    with pytest.raises(PipelineError, match=r"Give squeeze\(\) its axis"):
        project.update()


def test_the_ends_of_a_stated_range_of_values_are_checked(project):
    source = forward(project, "x, k", "return x[:, : k.tolist()[0]].sum(1, keepdim=True).expand(-1, k[0])")
    inputs = {"k": {"shape": [1], "values": {"min": 1, "max": 8}}}
    project.single("torch", source, {"x": X, "k": np.int64([3])}, inputs=inputs, exporter="torchscript")
    entry = project.entry()
    assert (entry["status"], entry["first_difference"]) == ("failed", "export")


def test_a_branch_lost_in_the_export_is_refused_by_its_line(project):
    source = forward(project, "x", "return x * 2 if x.shape[0] < 4 else x * 3")
    project.single("torch", source, {"x": X}, exporter="torchscript")
    with pytest.raises(PipelineError, match=r"batch=4, which is in the range.* net.py:5"):
        project.update()


def test_an_unsupported_node_is_traced_to_its_module(project):
    text = """
        import collections, torch
        class Volume(torch.nn.Module):
            def forward(self, x): return torch.linalg.det(x)
        def build(): return torch.nn.Sequential(collections.OrderedDict(body=torch.nn.Linear(3, 3), head=Volume()))
    """
    project.write("models/net.py", text)
    project.single("torch", "models/net.py:build", {"x": normal(4, 3, 3)})
    with pytest.raises(PipelineError, match="Det node 'head/Det_"):
        project.update()


@pytest.mark.engine_or_graph
def test_float64_data_is_converted_to_the_models_dtype(project, trained, capsys):
    torch.save(trained.state_dict(), project.root / "models/w.pt")
    np.save(project.root / "x.npy", X.astype(np.float64))
    project.single("torch", "models/net.py:build", data="x.npy", args=[5], weights="models/w.pt")
    project.expect({"input": X}, output=run(trained, X))
    assert "is float64, and is converted to the model's float32" in capsys.readouterr().err


def test_an_error_in_the_users_code_shows_their_line(project):
    project.single("torch", forward(project, "x", "return x @ torch.ones(3, 3)"), {"x": X})
    with pytest.raises(PipelineError, match=r"(?s)RuntimeError.*net.py:5: return x @"):
        project.update()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": -2}, {"max_norm": 1.0}, {"include_last_offset": True}])
@pytest.mark.parametrize("offsets", [None, [0, 3, 3, 8, 12]])
def test_the_substitute_for_an_embedding_bag_gives_the_same(mode, options, offsets):
    torch.manual_seed(0)
    bag, ids = torch.nn.EmbeddingBag(5, 3, mode=mode, **options), torch.randint(5, (12,) if offsets else (4, 3))
    given = ids, offsets and torch.tensor(offsets), torch.rand(ids.shape) if mode == "sum" else None
    with torch.no_grad():
        with Substituting():
            got = bag(*given)
        torch.testing.assert_close(got, bag(*given))


@pytest.mark.engine_or_graph
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_an_embedding_bag_builds_in_fp16(project, exporter):
    table, ids = np.sin(np.arange(80, dtype="f")).reshape(20, 4), np.arange(30).reshape(6, 5) % 20
    body = "return torch.nn.functional.embedding_bag(ids, torch.arange(80.0).sin().reshape(20, 4))"
    project.single("torch", forward(project, "ids", body), {"ids": ids}, {"precision": "fp16"}, exporter=exporter)
    project.expect({"ids": ids[:3]}, output=table[ids[:3]].mean(1))
