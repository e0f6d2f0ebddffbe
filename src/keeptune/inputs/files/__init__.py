"""Files -> records of named cells, a module per format. Nothing here decides what a cell means."""
