"""One reader for each layout of labels. All give the same records."""
