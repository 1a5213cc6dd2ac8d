"""Processes, devices, logging, and atomic and remote IO."""
