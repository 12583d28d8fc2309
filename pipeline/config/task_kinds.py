"""What sets some tasks apart from the others."""

GENERATING = ("generation", "speech-to-text")
WINDOWED = ("token-classification", "question-answering")  # these read a long text in windows, and others cut it
NEED_TRANSFORMERS = ("embedding", "reranking", "classification", *WINDOWED, *GENERATING)
ONLY_PAIRS = ("reranking", "question-answering")
PAIRED = (*ONLY_PAIRS, "classification", None)  # these take pairs of texts
PROCESSOR = "processor"  # the folder of the tokenizer or processor, in the output of `save` and beside the engine
PARTS: dict[str, tuple[str | None, ...]] = {"speech-to-text": ("encoder", "decoder")}
OUTPUTS = {  # those that an answer needs. A hub model's engine has no others, unless `outputs` names them
    "embedding": ("embedding",),
    "reranking": ("logits",),
    "classification": ("logits",),
    "token-classification": ("logits",),
    "question-answering": ("start_logits", "end_logits"),
    "detection": ("logits", "pred_boxes"),
}
