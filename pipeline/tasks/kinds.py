"""What sets some tasks apart from the others."""

NEED_TRANSFORMERS = ("embedding", "reranking", "classification", "generation", "speech-to-text")
GENERATING = ("generation", "speech-to-text")
PAIRED = ("reranking", "classification", None)  # these take pairs of texts
PROCESSOR = "processor"  # the folder of the tokenizer or processor, in the output of `save` and beside the engine
PARTS: dict[str, tuple[str | None, ...]] = {"speech-to-text": ("encoder", "decoder")}
