"""`keeptune facts`: training a model on facts from documents, and the benchmarks for it."""
