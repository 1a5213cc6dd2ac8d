"""One module for each value of `ConvertConfig.source`, with a function `list_entries(config) -> list[ShapeEntry]`.

`mesh_discovery` and `mesh_layout` are helpers of `meshes` and `voxels`, and `high_resolution` is a helper of `r2n2`.
"""
