"""`data`: a preview of how a file is read."""
