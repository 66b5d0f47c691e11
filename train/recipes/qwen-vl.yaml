# The `llava-7b` data and stages on Qwen3-VL-8B, with LoRA. Its projector needs no alignment, and stays frozen.
# It has not been run. Any Qwen2.5-VL or Qwen3-VL model can be the backbone.
extends: llava-7b
model:
  backbone: Qwen/Qwen3-VL-8B-Instruct
  tower: null
align: null
ground:
  train: {projector: 0, lora: 1e-4}
chat:
  train: {projector: 0, llm: 0, lora: 1e-4}
refer:
  train: {sampler: 1e-4}
