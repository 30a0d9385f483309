# @package _global_
# A step of about a millisecond on a CPU.
model: {_target_: models.Stack, width: 64, depth: 1}
dataset: {_target_: models.Noise, width: "${model.width}"}
schedule: {batch_size: 64}
optimizer: {lr: 1e-4, weight_decay: 0.01}
