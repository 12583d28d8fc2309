"""What sets some tasks apart from the others."""

NEED_TRANSFORMERS = ("embedding", "classification", "generation", "speech-to-text")
GENERATING = ("generation", "speech-to-text")
PROCESSOR = "processor"  # the folder of the tokenizer or processor, in the output of `save` and beside the engine
PARTS: dict[str, tuple[str | None, ...]] = {"speech-to-text": ("encoder", "decoder")}
