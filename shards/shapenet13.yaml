# ShapeNet-13 at 32^3, with the standard split. Give root and split here, or as key=value after the file's name.
#   train:    cpg3d train --config res32
#   evaluate: cpg3d evaluate runs/res32 --data shards/shapenet13 --views 1
# For res64 and res128, add finer=ShapeNetCore.v1
source: r2n2
root: data/ShapeNet  # holds ShapeNetRendering and ShapeNetVox32
split: data/ShapeNet.json  # Pix2Vox's
out: shards/shapenet13
