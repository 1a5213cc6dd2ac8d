# OGN's ShapeNet cars, the paper's 64^3 and 128^3 benchmark.
#   train:    cpg3d train --config res128 data.path=shards/cars run.dir=runs/cars128 loss.l3d=0
#   evaluate: cpg3d evaluate runs/cars128 --data shards/cars
# There is one class, so L3D has nothing to learn. Do not start from a ShapeNet-13 model: it has seen most test cars.
source: ogn
root: data/ogn  # holds shapenet_cars and the three lists
renderings: data/ShapeNet/ShapeNetRendering
out: shards/cars
