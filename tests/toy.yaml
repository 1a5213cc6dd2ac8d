# Every part of the model, at the smallest size that still learns.
model:
  backbone: {name: test_resnet, pretrained: false, image_size: 32}
  features: 64
  prior_widths: [4, 4, 8, 8, 16]
  fusion: {units: 1, head_width: 4}
  decoder_widths: [16, 16, 8, 8]
  refiner_width: 4
loss: {dice: 1}
optim: {lr: 1.0e-2}
train: {precision: fp32, log_every_steps: 1, validate_every_epochs: 100}
