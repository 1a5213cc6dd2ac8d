"""The dataset format: its manifest, tars and Zarr store, and the versioned records that all formats share."""
