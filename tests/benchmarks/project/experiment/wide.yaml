# @package _global_
# 50M parameters.
model: {_target_: models.Stack, width: 1024, depth: 24}
dataset: {_target_: models.Noise, width: "${model.width}"}
schedule: {batch_size: 64}
optimizer: {lr: 1e-4, weight_decay: 0.01, clip: 1.0, ema: 0.99}
