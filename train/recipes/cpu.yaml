# The checkpoint that comes with Deixis, sized for two CPU cores. model/shipped/README.md has the commands.
model:
  text_encoder: google/siglip-base-patch16-224
  plain_chat: base
  regions_as: token
  sampler: {width: 256, points: 128, centres: [16, 4], neighbours: 8}
  head: {width: 128, image_blocks: 3, threshold: 0.23}
data:
  max_validation_images: 64
align:
  train: {sampler: 1e-3}
  tasks: {region: 8}
  loss: {language: 0}
  epochs: 2
  batch: 32
  weight_decay: 0.05
  flip: false
  validations: 0
ground:
  train: {head: 1.2e-3}
  tasks: {locate: 16, absent: 20, expression: 8}
  loss: {language: 0}
  epochs: 6
  batch: 128
  weight_decay: 0.05
  flip: false
  validations: 0
refer:
  train: {lora: 1e-3, tokens: 5e-3, sampler: 3e-4}
  tasks: {region_chat: 10, grounded_chat: 2}
  batch: 20
  flip: false
  validations: 0
