# The recipe with the best measured scores, and the recommended one for your own data.
data:
  path: shards/meshes
model:
  backbone: {name: vit_small_patch14_dinov2.lvd142m, image_size: 154, stages: [2, 5, 8, 11], frozen: true}
  projection: true
  features: 512
  prior_vote: 0.3
  prior_widths: [8, 16, 32, 64, 128]
  fusion: {head_width: 16}
  decoder_widths: [128, 64, 32, 16]
  refiner_width: 16
loss:
  dice: 1
  l2d: 0.1
  l3d: 0.1
augment:
  colour: 0
  background: 0
  shift: 0
  stretch: 0.25
  drop_fused: 0.7
optim:
  lr: 2.0e-3
  lr_scaling: sqrt  # the learning rate is lr x sqrt(ranks x accumulation)
  weight_decay: 0.05
  schedule: cosine
  warmup_epochs: 8
train:
  epochs: 280
  validate_every_epochs: 70
  feature_cache_gb: 8
  validation_views: 6
run:
  dir: runs/fast
