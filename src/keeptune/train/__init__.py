"""The one training loop, the method protocol and checkpoints."""
