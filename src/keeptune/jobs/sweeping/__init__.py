"""The parts of `keeptune sweep`: which arms, how many fit, running them, and which to recommend."""
