# The training set for Pix3D: ShapeNet's chairs, pasted on your photographs of rooms.
#   train: cpg3d train --config res32 data.path=shards/chairs run.dir=runs/chairs loss.l3d=0 augment.zoom=0.15
source: r2n2
root: data/ShapeNet
split: data/ShapeNet.json
classes: [chair]
backgrounds: data/backgrounds
out: shards/chairs
