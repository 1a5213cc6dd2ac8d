"""The segmenter, and localization of the object in an image."""
