# Pix3D, with every shape in the test split. Train on chairs.yaml, then read the subset "clear chairs", which is the benchmark.
#   evaluate: cpg3d evaluate runs/chairs --data shards/pix3d --classes chair
source: pix3d
root: data/pix3d  # holds pix3d.json
out: shards/pix3d
priors: false
