"""Race greedy generation against Transformers in fp16: eager, and compiled with a static cache.

python -m benchmarks.generation examples/generation/artifacts/engines/gpt2-fp16 "The best way to learn a language is"
python -m benchmarks.generation examples/whisper/artifacts/engines/whisper-fp16 examples/whisper/models/speech/water.ogg

A call goes from the prompt or the audio file to the text. One whose text differs from the eager one's is marked.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import clock
from pipeline import tasks
from pipeline.tasks.processors import Pretrained

NEW_TOKENS = 64


def peer(facts: dict[str, Any], sample: str, **options: Any) -> Callable[[], str]:
    found, is_speech = Pretrained(facts["location"], facts["revision"]), facts["name"] == "speech-to-text"
    model = found.load("AutoModelForSpeechSeq2Seq" if is_speech else "AutoModelForCausalLM", "model").half().cuda()

    def call() -> str:
        given = found.features(Path(sample)) if is_speech else found.tokenizer([sample], return_tensors="np")
        inputs = {name: torch.from_numpy(array).cuda() for name, array in given.items()}
        inputs = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS, **options)[0]
        return str(found.tokenizer.decode(tokens, skip_special_tokens=True).removeprefix(sample))

    return call


def main(folder: str, sample: str) -> None:
    with tasks.load(folder) as task:
        manifest = task.engines[-1].manifest
        calls = {
            "trt-pipeline": lambda: task.generate(sample, NEW_TOKENS),
            "eager": peer(manifest.task, sample),
            "compiled-static-cache": peer(manifest.task, sample, cache_implementation="static"),
        }
        texts = {name: call() for name, call in calls.items()}
        times = clock.race({name: clock.repeat(lambda _, call=call: call()) for name, call in calls.items()}, calls=3)  # type: ignore[misc]
    tokenizer = Pretrained(manifest.task["location"], manifest.task["revision"]).tokenizer
    rows = {
        name: {
            "tokens_per_second": round(len(tokenizer.encode(text, add_special_tokens=False)) / times[name] * 1e3),
            "same_text": text == texts["eager"],
        }
        for name, text in texts.items()
    }
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **manifest.toolchain, "results": rows}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
