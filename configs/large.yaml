# For GPUs and thousands of shapes: `fast` with a larger backbone that is fine-tuned, on augmented images.
# Add model.resolution=128 if every source of the dataset has grids that fine.
data:
  path: shards/furniture-large
model:
  backbone: {name: vit_base_patch14_dinov2.lvd142m, image_size: 224, stages: [2, 5, 8, 11]}
  projection: true
  prior_vote: 0.3
loss:
  dice: 1
  l2d: 0.1
  l3d: 0.1
augment:
  stretch: 0.25
  drop_fused: 0.7
optim:
  lr: 1.0e-3
  lr_scaling: sqrt  # the learning rate is lr x sqrt(ranks x accumulation)
  backbone_lr_scale: 0.01
  weight_decay: 0.05
  schedule: cosine
  warmup_epochs: 3
train:
  epochs: 200
  validate_every_epochs: 10
run:
  dir: runs/large
