"""Cameras, occupancy grids, meshes, and conversions between them. `camera` defines the axis conventions."""
