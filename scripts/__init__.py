"""The command line, the quick start and speed benchmarks."""
