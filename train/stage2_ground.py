"""Stage 2: train the grounding tokens and head on labelled objects."""

from deixis.train.entry import main

if __name__ == "__main__":
    main(__file__)
