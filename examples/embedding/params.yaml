models:
  minilm:
    framework: torch
    source: hf://sentence-transformers/all-MiniLM-L6-v2
    revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
    task: embedding
    data: models/texts.txt

engines:
  minilm-fp16:
    model: minilm
    precision: fp16
    validate: {min_cosine: 0.999}
