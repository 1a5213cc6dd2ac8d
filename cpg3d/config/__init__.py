"""Typed settings and command options, and their loading from presets, files and overrides."""
