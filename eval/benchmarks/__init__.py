"""One module for each family of benchmarks: its published layout, how it is asked, and how it is marked."""
