"""Files in; records, training rows and scenes out."""
