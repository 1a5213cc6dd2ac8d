"""Sampling, reading and augmenting the batches of a stored dataset."""
