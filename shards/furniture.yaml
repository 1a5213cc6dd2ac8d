# The Furniture benchmark, whose meshes `make data/furniture` builds.
#   train: cpg3d train --config fast data.path=shards/furniture run.dir=runs/furniture train.epochs=150 train.validate_every_epochs=50
source: meshes
root: data/furniture/meshes
split: data/furniture/split.json
views: 12
licence: >-
  Furniture: Sweet Home 3D's models by eTeks, Scopia, Andrew Kator & Jennifer Legaz, Reallusion and Blend Swap's
  authors, under CC0 or CC BY 3.0. Sharing a shape or a picture of one requires credit to its author.
out: shards/furniture
