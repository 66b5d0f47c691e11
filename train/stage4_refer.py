"""Stage 4: train the sampler and the prompt path on regions."""

from deixis.train.entry import main

if __name__ == "__main__":
    main(__file__)
