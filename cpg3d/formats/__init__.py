"""Mesh, voxel and image files."""
