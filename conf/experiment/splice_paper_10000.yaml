# @package _global_
# SpliceAI's CNN as published, with 10000 bases of context: 696,739 parameters.
#   python -m platform +experiment=splice_paper_10000 dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults: [splice_paper_80, _self_]

model: {context: 10000}
schedule: {batch_size: 12}
