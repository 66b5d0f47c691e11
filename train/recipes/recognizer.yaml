# The shipped recognizer, from captions and labelled objects.
#   deepspeed train/recognizer.py --recipe recognizer --data LABELS --out RUN
recognizer:
  train: {lora: 1e-3, adapter: 1e-3}
  epochs: 3
  batch: 16
