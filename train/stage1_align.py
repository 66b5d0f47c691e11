"""Stage 1: train the projector on captions."""

from deixis.train.entry import main

if __name__ == "__main__":
    main(__file__)
