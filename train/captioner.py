"""Train the attention captioner."""

from deixis.train.entry import main

if __name__ == "__main__":
    main(__file__)
