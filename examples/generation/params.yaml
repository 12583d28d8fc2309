models:
  gpt2:
    framework: torch
    source: hf://distilbert/distilgpt2
    revision: 2290a62682d06624634c1f46a6ad5be0f47f38aa
    task: generation
    data: models/prompts.txt
    max_length: 256 # of the prompt and its continuation together

engines:
  gpt2-fp16:
    model: gpt2
    precision: fp16
