"""The bundle format, its model card, and catalogue editing."""
