# @package _global_
# The JAX port's transformer, with one block: 498,627 parameters.
#   python -m platform +experiment=splice_transformer dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults:
  - override /model: splice_transformer
  - override /dataset: genome_human
  - override /schedule: staircase

main_metrics: [eval/donor_1_accuracy, eval/acceptor_1_accuracy, eval/donor_auc, eval/acceptor_auc]
seed: 42
dataset: {workers: 2}
schedule: {batch_size: 96}
optimizer:
  lr: 1e-3
  weight_decay: 0.1
  clip: 1.0
  no_decay: ["*.bias", pos_embedding, ln, "blocks.*.ln1", "blocks.*.ln2"]
eval: {every: 1epoch}
checkpoint: {every: 2epochs, keep_last: null}
declared:  # about nine tenths of the 162,706 windows that hg19 has for training and validation
  examples: 146435
  facts: {window: "${dataset.window}", max_context: "${dataset.max_context}"}
