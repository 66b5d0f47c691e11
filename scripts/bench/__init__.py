"""`deixis bench`: Deixis and a baseline, timed on the same work in one run."""
