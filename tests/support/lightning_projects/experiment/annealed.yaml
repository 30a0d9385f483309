# @package _global_
model: {_target_: annealed.Annealed}
schedule: {steps: 3epochs}
optimizer: {clip: 0.5}
log: {every: 1}
