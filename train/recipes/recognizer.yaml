# The shipped recognizer, from captions and labelled objects.
#   deepspeed train/recognizer.py --recipe recognizer --data LABELS --out RUN
data:
  balance: 0.03
recognizer:
  train: {lora: 3e-3, adapter: 5e-4}
  epochs: 2
  batch: 16
