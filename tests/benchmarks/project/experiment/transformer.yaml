# @package _global_
# A language model in Flax, of 1M parameters.
model: {_target_: transformer_flax.Transformer, vocabulary: 1024, width: 128, depth: 4}
dataset: {_target_: tokens.Tokens, vocabulary: "${model.vocabulary}", length: 128}
schedule: {steps: 1000, batch_size: 8}
optimizer: {lr: 1e-4, weight_decay: 0.01, clip: 1.0}
