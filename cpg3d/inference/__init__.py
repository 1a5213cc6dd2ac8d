"""The model bundle, and the way from an image to a file."""
