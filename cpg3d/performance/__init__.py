"""The measurements of `cpg3d bench`."""
