"""`push`: uploading a model and its card to the hub."""
