# `finetune` from Qwen3-VL-2B, sized for one 24 GB GPU. It needs no --init.
#   deepspeed train/stage2_ground.py --recipe finetune-qwen --data LABELS --out RUN
extends: finetune
model:
  backbone: Qwen/Qwen3-VL-2B-Instruct
  head: {width: 256}
  sampler: {width: 256}
ground:
  train: {head: 1e-3, sampler: 1e-3, lora: 1e-4}
