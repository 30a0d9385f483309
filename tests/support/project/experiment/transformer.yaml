# @package _global_
# A plain Flax transformer on random tokens.
model: {_target_: transformer_flax.Transformer}
dataset: {_target_: transformer_flax.Tokens}
schedule: {steps: 4, batch_size: 32}
log: {every: 1}
