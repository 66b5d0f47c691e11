# RefCOCO, RefCOCO+ and RefCOCOg: LoRA, the head and SAM's decoder, trained together. It is meant for eight 80 GB GPUs,
# and has not been run at that scale. `deixis data download refcoco coco visual-genome` fetches its data.
# To tune the vision tower too, add: ground.train.tower=2e-6 refer.train.tower=1e-6
model:
  backbone: llava-hf/llava-1.5-7b-hf
  second_encoder: facebook/dinov2-large
  sam: facebook/sam2.1-hiera-large
  sampler: {width: 512}
  head: {width: 256, image_blocks: 6, phrase_blocks: 6, seg_prompt: true}
lora: {rank: 128, alpha: 256}
data:
  train:
    - {path: datasets/refcoco, images: datasets/coco, weight: 4}
    - datasets/coco
    - datasets/visual-genome
  # The validation and test images of all three sets leave every source, the other two sets' training splits included.
  evaluation:
    - {path: datasets/refcoco, images: datasets/coco}
  max_validation_images: 256
engine:
  zero: 2
  precision: bf16
  cache_gb: 0
  save_minutes: 30
# Both stages keep their last weights: choosing by validation would choose on the benchmark's own images.
ground:
  train: {lora: 2e-4, projector: 2e-5, tokens: 2e-4, head: 2e-4, sam_decoder: 1e-4, tower: 0}
  tasks: {expression: 12, locate: 4, absent: 1, grounded_caption: 1}
  masks_per_image: 8
  samples: 7680000  # 30,000 steps
  batch: 256
refer:
  train: {lora: 5e-5, tokens: 5e-5, head: 5e-5, sam_decoder: 5e-5, sampler: 1e-4, tower: 0}
  tasks: {expression: 24, region: 2, locate: 1}
  masks_per_image: 16
  samples: 1280000  # 5,000 steps
  batch: 256
