# The paper's model and recipe at 32^3. They are the defaults; docs/configuration.md lists every key.
# With under 4,000 training shapes, and unless optim.lr is set, docs/paper.md's small-dataset recipe is used.
optim:
  lr_scaling: sqrt  # the learning rate is lr x sqrt(ranks x accumulation)
run:
  dir: runs/res32
