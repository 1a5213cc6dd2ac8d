# ModelNet10, as downloaded. Its train and test directories are the split, and val is held out from train.
#   train: cpg3d train --config fast data.path=shards/modelnet10
source: meshes
root: data/ModelNet10  # holds CLASS/train and CLASS/test
up: +z
front: -x
class_front: [bed=-y, chair=-y, toilet=-y]
out: shards/modelnet10
