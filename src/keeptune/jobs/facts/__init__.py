"""`keeptune facts`: teaching a model facts from documents, and the benchmarks for it."""
