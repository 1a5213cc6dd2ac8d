# The paper's model and recipe at 64^3. The dataset must hold 64^3 grids.
model:
  resolution: 64
# With under 4,000 training shapes, and unless optim.lr is set, docs/paper.md's small-dataset recipe is used.
optim:
  lr_scaling: sqrt  # the learning rate is lr x sqrt(ranks x accumulation)
run:
  dir: runs/res64
