# @package _global_
model: {_target_: autoencoder.Autoencoder}
schedule: {steps: 3epochs}
log: {every: 1}
