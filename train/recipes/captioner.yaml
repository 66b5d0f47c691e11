# The shipped attention captioner. Add captioner.model.attention=hard or none for the other two.
#   deepspeed train/captioner.py --recipe captioner --data CAPTIONS --out RUN
data:
  balance: 0.03  # it acts only if the data also has labelled objects
captioner:
  train: {decoder: 3e-3}
  epochs: 8
  batch: 16
  weight_decay: 0.3
