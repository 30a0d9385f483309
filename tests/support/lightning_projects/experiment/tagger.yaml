# @package _global_
model: {_target_: tagger.Tagger, decay: 0.1}
dataset: {_target_: tagger.Words}
schedule: {steps: 17}
optimizer: {clip: 0.3}
log: {every: 1}
