# @package _global_
# 1M parameters.
model: {_target_: llama.Llama, vocabulary: 1024, width: 128, depth: 4}
dataset: {_target_: llama.Tokens, vocabulary: "${model.vocabulary}", length: 128}
schedule: {batch_size: 8}
optimizer: {lr: 1e-4, weight_decay: 0.01, clip: 1.0}
