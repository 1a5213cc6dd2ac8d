# The paper's model and recipe at 128^3. The dataset must hold 128^3 grids.
model:
  resolution: 128
# With under 4,000 training shapes, and unless optim.lr is set, docs/paper.md's small-dataset recipe is used.
optim:
  lr_scaling: sqrt  # the learning rate is lr x sqrt(ranks x accumulation)
run:
  dir: runs/res128
