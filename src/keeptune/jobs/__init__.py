"""One module per job. These functions are the public Python API."""
