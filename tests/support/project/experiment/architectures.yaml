# @package _global_
# Plain torch models of many kinds.
model: {_target_: architectures.ResNet}
dataset: {_target_: architectures.Mixed}
schedule: {steps: 20, batch_size: 8}
optimizer: {lr: 3e-3}
log: {every: 1}
