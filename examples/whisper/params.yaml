models:
  whisper:
    framework: torch
    source: hf://openai/whisper-tiny
    revision: 169d4a4341b33bc18d8881c4b69c2e104e1cc0af
    task: speech-to-text
    data: models/speech
    max_length: 128

engines:
  whisper-fp16: # two engines in one folder: encoder and decoder
    model: whisper
    precision: fp16
