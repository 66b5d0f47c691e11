"""Stage 5: build a language field from the model's region captions."""

from deixis.train.entry import main

if __name__ == "__main__":
    main(__file__)
