# LLaVA's alignment, then LLaVA-Grounding's stages and Ferret's sampler, at their published rates and lengths.
# It is meant for eight 80 GB GPUs, and has not been run. `deixis data download llava-7b` fetches its data.
model:
  backbone: lmsys/vicuna-7b-v1.5
  tower: openai/clip-vit-large-patch14-336
  second_encoder: facebook/dinov2-large
  sam: facebook/sam2.1-hiera-large
  sampler: {width: 1024}
  head: {width: 256, image_blocks: 6, phrase_blocks: 4, seg_prompt: true}
lora: {rank: 128, alpha: 256}
data:
  train:
    - datasets/coco
    - {path: datasets/refcoco, images: datasets/coco}
    - {path: datasets/llava-instruct, images: datasets/coco}
    - datasets/visual-genome
  evaluation:
    - {path: datasets/refcoco, images: datasets/coco}
  max_validation_images: 256
engine:
  zero: 2
  precision: bf16
  cache_gb: 0
  save_minutes: 30
align:
  train: {projector: 1e-3}
  tasks: {caption: 5}
  samples: 558000
  batch: 256
ground:
  train: {projector: 1e-4, tokens: 1e-4, head: 1e-4, sam_decoder: 1e-4}
  tasks: {locate: 6, absent: 2, expression: 7, grounded_caption: 1, caption: 1}
  samples: 3840000  # 30,000 steps
  batch: 128
chat:
  train: {llm: 2e-5, projector: 2e-5, tokens: 2e-5, head: 1e-4, sam_decoder: 1e-4}
  tasks: {chat: 4, grounded_chat: 4, expression: 1, grounded_caption: 2, presence: 2, locate: 1, absent: 1}
  loss: {grounding: 0.1}
  samples: 1280000  # 10,000 steps
  batch: 128
refer:
  train: {sampler: 2e-5, prompt_path: 2e-5, lora: 2e-5}
  tasks: {region: 8, region_chat: 2, marks: 1, chat: 1, grounded_caption: 1, locate: 1, absent: 1}
  loss: {grounding: 0.1}
  samples: 2560000  # 20,000 steps
  batch: 128
