"""Training: the loop, its engines, checkpoints, validation and logging."""
