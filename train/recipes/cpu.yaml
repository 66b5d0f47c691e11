# The checkpoint that comes with Deixis, sized for two CPU cores. model/shipped/README.md has the commands.
model:
  text_encoder: google/siglip-base-patch16-224
  plain_chat: base
  sampler: {width: 256, points: 128, centres: [16, 4], neighbours: 8}
  head: {width: 128, image_blocks: 3, threshold: 0.3}
data:
  balance: 0.03
  max_validation_images: 64
ground:
  train: {head: 2e-3, sampler: 1e-3}
  tasks: {locate: 16, absent: 24, expression: 6, grounded_chat: 1, region: 6}
  loss: {language: 0}
  epochs: 8
  batch: 160
  weight_decay: 0.05
  flip: false
  validations: 0
refer:
  train: {lora: 1e-3, tokens: 5e-3, sampler: 2e-4}
  tasks: {region_chat: 7, grounded_chat: 1}
  epochs: 1
  batch: 16
  flip: false
  validations: 0
