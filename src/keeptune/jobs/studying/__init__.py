"""The parts of `keeptune study`."""
