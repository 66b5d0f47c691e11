"""Train the recognizer, which names what an image or a region shows."""

from deixis.train.entry import main

if __name__ == "__main__":
    main(__file__)
