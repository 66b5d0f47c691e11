# Your own data: one stage that trains whatever its labels reach, and keeps the best checkpoint.
#   deepspeed train/stage2_ground.py --recipe finetune --init shipped --data LABELS --out RUN
data:
  balance: 0.05
ground:
  train: {tokens: 1e-3, head: 5e-4, sampler: 5e-4, lora: 2e-4, sam_decoder: 1e-5}
  tasks:
    {locate: 6, absent: 2, expression: 4, tile: 3, region: 4, presence: 1, grounded_caption: 1, caption: 1,
     chat: 4, grounded_chat: 4, region_chat: 2}
  epochs: 20
  batch: 16
  masks_per_image: 2
  validations: 5
  keep: best
