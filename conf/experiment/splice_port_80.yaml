# @package _global_
# The JAX port's CNN, with 80 bases of context: 92,355 parameters.
#   python -m platform +experiment=splice_port_80 dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults:
  - override /model: splice_cnn
  - override /dataset: genome_human
  - override /schedule: staircase

main_metrics: [eval/donor_1_accuracy, eval/acceptor_1_accuracy, eval/donor_auc, eval/acceptor_auc]
seed: 42
model: {variant: port}
dataset: {workers: 2}
schedule: {batch_size: 96}
optimizer: {lr: 1e-3, weight_decay: 0.1, clip: 1.0, no_decay: ["*.bias"]}
eval: {every: 1epoch}
checkpoint: {every: 2epochs, keep_last: null}
declared:  # about nine tenths of the 162,706 windows that hg19 has for training and validation
  examples: 146435
  facts: {window: "${dataset.window}", max_context: "${dataset.max_context}"}
