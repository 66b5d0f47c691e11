# A few steps of each stage from the shipped checkpoint, on five photographs. Sized for two CPU cores.
init: shipped
data:
  train: [demo:photographs]
  max_validation_images: 8
align:
  train: {sampler: 1e-4}
  tasks: {region: 8}
  loss: {language: 0}
  samples: 96
  batch: 12
  flip: false
  validations: 0
ground:
  train: {head: 2e-4}
  tasks: {locate: 8, absent: 3, expression: 3}
  loss: {language: 0}
  samples: 720
  batch: 12
  flip: false
  validations: 1
chat:
  train: {tokens: 1e-4, lora: 5e-5}
  tasks: {grounded_caption: 2, grounded_chat: 2}
  samples: 24
  batch: 6
  flip: false
  validations: 0
refer:
  train: {sampler: 1e-4, lora: 5e-5}
  tasks: {region: 8, region_chat: 2}
  samples: 60
  batch: 12
  flip: false
  validations: 1
field:
  scene: demo:stereo
