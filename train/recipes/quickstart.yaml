# SmolVLM-256M on five photographs, sized for two CPU cores. It learns those photographs, and little else.
data:
  train: [demo:photographs]
  max_validation_images: 8
align:
  train: {projector: 2e-5}
  tasks: {caption: 3}
  samples: 60
  batch: 6
  flip: false
  validations: 1
ground:
  train: {projector: 1e-5, tokens: 2e-3, head: 1e-3}
  tasks: {locate: 8, absent: 3, expression: 3}
  samples: 2400
  batch: 12
  flip: false
  validations: 1
chat:
  train: {projector: 1e-5, tokens: 1e-3, head: 3e-4, lora: 5e-4}
  tasks: {grounded_caption: 2, presence: 2, chat: 1, grounded_chat: 2, locate: 3, absent: 1}
  samples: 840
  batch: 12
  flip: false
  validations: 1
refer:
  train: {sampler: 1e-3, prompt_path: 1e-4, lora: 3e-4, head: 2e-4}
  tasks: {region: 8, region_chat: 2, locate: 2, absent: 1, grounded_caption: 1}
  samples: 1680
  batch: 12
  flip: false
  validations: 1
field:
  scene: demo:stereo
