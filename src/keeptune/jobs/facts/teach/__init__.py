"""`keeptune facts teach`: a folder of documents, taught so that it can be asked about."""
