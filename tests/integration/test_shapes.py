"""Dynamic axes that are related, empty or apart, and models that take lists."""

import numpy as np
import pytest
import torch
from support import GOOD, HAS_GPU, assert_close, graph, normal

import pipeline
from pipeline.errors import InputError, PipelineError
from pipeline.runtime import Manifest
from pipeline.runtime.signature import Signature

pytestmark = pytest.mark.engine_or_graph
CACHE = {
    "past": {"shape": ["batch", "past", 4]},
    "x": {"shape": ["batch", "seq", 4]},
    "mask": {"shape": ["batch", "total"]},
}


class Decoder(torch.nn.Module):
    def forward(self, x, past, mask):
        present = torch.cat([past, x], 1)
        return {"y": x @ (present * mask[..., None]).transpose(1, 2) @ present, "present": present}


def step(past, seq):
    return {"x": normal(2, seq, 4), "past": normal(2, past, 4), "mask": normal(2, past + seq)}


def optimized(tmp_path, model, samples, **settings):
    result = pipeline.optimize(model, samples, output_dir=tmp_path / "e", **settings)
    assert result.status == GOOD, result.reason
    return result, Manifest.load(result.folder)


@pytest.mark.parametrize("samples", [[step(0, 3), step(3, 1)], None], ids=["samples", "random"])
def test_an_axis_may_be_empty_and_another_the_sum_of_two(tmp_path, samples):
    dims = {"past": {"min": 0, "opt": [0, 8], "max": 15}, "seq": {"min": 1, "opt": 2, "max": 4}, "total": "past + seq"}
    result, manifest = optimized(
        tmp_path,
        Decoder(),
        samples,
        inputs=CACHE,
        dims=dims,
        build={"profiles": [{"seq": 1}, {"past": 0}]} if samples else {},
    )
    assert str(manifest.dims["total"]) == "1 to 19 (past + seq)"
    assert {0, 8, 15} <= {point["past"] for point in result.verdict.shapes}
    assert all(point["total"] == point["past"] + point["seq"] for point in result.verdict.shapes)
    shapes = {"x": (1, 2, 4), "past": (1, 3, 4), "mask": (1, 4)}
    with pytest.raises(InputError, match=r"'total' is 4 in input 'mask'; it must be past \+ seq, which is 5"):
        Signature(manifest).check_shapes(tuple(shapes[tensor.name] for tensor in manifest.inputs))
    if HAS_GPU:
        with result.load() as engine:
            assert_close(engine(step(0, 2))["present"], normal(2, 2, 4))


@pytest.mark.parametrize(
    ("dims", "said"),
    [
        ({"total": "pest + seq"}, "'pest' is no dynamic axis.*past"),
        ({"total": "past * seq"}, "expected sizes, or a sum"),
        ({"total": "past - 1"}, "past - 1 can be -1"),
        ({"total": "past + seq", "batch": {"min": 0}}, "at least one sample"),
    ],
)
def test_a_wrong_sum_is_refused(tmp_path, dims, said):
    with pytest.raises(PipelineError, match=said):
        pipeline.optimize(Decoder(), [step(0, 3), step(3, 1)], inputs=CACHE, dims=dims, output_dir=tmp_path)


def test_texts_and_images_have_batches_of_their_own(tmp_path):
    class Pairs(torch.nn.Module):
        def forward(self, text, mask, image):
            return (text * mask) @ image.mean(2).T

    result, manifest = optimized(
        tmp_path, Pairs(), [{"text": normal(4, 6), "mask": normal(4, 6, seed=1), "image": normal(4, 6, 5)}]
    )
    text, mask, image = (tensor.shape[0] for tensor in manifest.inputs)
    assert text == mask != image
    assert any(f"'{image}', 1 to 4, comes from the samples" in text for text in result.verdict.warnings)


def test_two_towers_of_one_shape_have_batches_of_their_own(tmp_path):
    model = graph("(float[?, 8] a, float[?, 8] b) => (float[?, ?] y) { t = Transpose(b) y = MatMul(a, t) }")
    _, manifest = optimized(tmp_path, model, [{"a": normal(4, 8), "b": normal(4, 8, seed=1)}])
    assert manifest.dims.keys() == {"a_batch", "b_batch"}


def test_a_list_of_images_is_taken_one_at_a_time(tmp_path):
    class Detector(torch.nn.Module):
        def forward(self, images: list[torch.Tensor]):
            assert isinstance(images, list)
            return [{"scores": image.amax((1, 2))} for image in images]

    for images in ([normal(3, 4, 5), normal(3, 6, 4)], [normal(3, 4, 5), normal(3, 4, 5, seed=1)]):
        result, manifest = optimized(tmp_path, Detector(), [{"images": images}])
        assert (manifest.dims["batch"].max, result.verdict.samples) == (1, 2)


def test_the_opset_is_raised_to_one_that_has_the_models_operators(tmp_path):
    ops = pytest.importorskip("torchvision.ops")
    feed = {"input": normal(2, 2, 5, 5), "offset": normal(2, 18, 3, 3)}
    result, _ = optimized(tmp_path, ops.DeformConv2d(2, 3, 3), [feed])
    assert (result.verdict.opset, result.verdict.rewrites) == (19, {"deform-conv": 1})


def test_a_mixture_of_experts_is_exported_and_left_as_it_was(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = transformers.MixtralModel(
        transformers.MixtralConfig(vocab_size=9, num_hidden_layers=1, initializer_range=0.5, **sizes)
    )
    optimized(tmp_path, model, [{"input_ids": np.arange(8).reshape(2, 4)}])
    assert not any("forward" in vars(layer) for layer in model.modules())


def test_bfloat16_samples_are_taken(tmp_path):
    _, manifest = optimized(tmp_path, torch.nn.Linear(8, 4).bfloat16(), [torch.from_numpy(normal(4, 8)).bfloat16()])
    assert manifest.inputs[0].dtype == "float32"
