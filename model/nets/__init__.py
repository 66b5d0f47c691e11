"""The networks: backbone, encoders, sampler, grounding head and SAM."""
