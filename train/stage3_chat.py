"""Stage 3: train the language model on grounded and plain chat."""

from deixis.train.entry import main

if __name__ == "__main__":
    main(__file__)
