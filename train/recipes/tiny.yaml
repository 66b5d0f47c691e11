# Every stage on tiny random models, with no download. It tests an installation; its answers are noise.
model:
  backbone: tiny:idefics3
  second_encoder: tiny:dino
  sam: tiny:sam2
  sampler: {width: 16, points: 64, centres: [16, 4], neighbours: 4}
  head: {width: 16, image_blocks: 1, phrase_blocks: 1, seg_prompt: true}
lora: {rank: 4, alpha: 8}
data:
  train: [demo:photographs]
  max_validation_images: 2
align:
  train: {projector: 1e-3}
  tasks: {caption: 2}
  samples: 32
  batch: 8
  validations: 1
ground:
  train: {projector: 1e-3, tokens: 1e-2, head: 3e-3, sam_decoder: 1e-4}
  tasks: {locate: 3, absent: 1}
  samples: 32
  batch: 8
  validations: 1
chat:
  train: {projector: 1e-3, tokens: 1e-2, head: 1e-3, lora: 3e-3}
  tasks: {grounded_caption: 1, grounded_chat: 1, presence: 1, chat: 1, locate: 1}
  samples: 32
  batch: 8
  validations: 1
refer:
  train: {sampler: 3e-3, prompt_path: 1e-3, lora: 1e-3}
  tasks: {region: 3, region_chat: 1, marks: 1, locate: 1}
  samples: 32
  batch: 8
  validations: 1
field:
  scene: demo:stereo
  embedder: tiny:bert
  clicks_per_side: 3
  min_mask_quality: 0
recognizer:
  model: {blocks: 1, lora: {rank: 4, alpha: 8}}
  train: {lora: 3e-3, adapter: 3e-3}
  samples: 8
  batch: 2
  validations: 1
captioner:
  model: {encoder: "tiny:cnn", side: 64, width: 16, attention_width: 8}
  train: {decoder: 1e-2}
  min_word_count: 1
  samples: 8
  batch: 2
  validations: 1
