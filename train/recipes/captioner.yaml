# The shipped attention captioner. Add captioner.model.attention=hard or none for the other two.
#   deepspeed train/captioner.py --recipe captioner --data CAPTIONS --out RUN
captioner:
  train: {decoder: 3e-3}
  epochs: 10
  batch: 16
  weight_decay: 0.1
