"""Convert source data to a cpg3d dataset.

`build.build_dataset` runs the steps in order: a module in `sources` lists the shapes, `selection` filters them,
`staging` converts each one to its own file, `assignment` sets a source's splits and classes, `merging` combines the
sources, `writer` writes the dataset files, and `output_directory` publishes them.
"""
