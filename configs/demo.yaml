# Every component of CPG3D, at a size that trains in a few minutes on two cores. It downloads nothing.
data:
  path: shards/synthetic
model:
  backbone: {name: resnet10t, pretrained: false, image_size: 64}
  features: 256
  prior_widths: [4, 8, 16, 32, 64]
  fusion: {head_width: 8}
  decoder_widths: [64, 32, 16, 8]
  refiner_width: 8
loss:
  dice: 1
  l2d: 0.1
  l3d: 0.1
optim:
  lr: 3.0e-3
  lr_scaling: sqrt
  schedule: cosine
  warmup_epochs: 2
train:
  epochs: 40
  validate_every_epochs: 10
run:
  dir: runs/demo
