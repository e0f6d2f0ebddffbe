"""From files to rows, from rows to tokens with a weight each, and from those to batches."""
