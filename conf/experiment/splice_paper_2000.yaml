# @package _global_
# SpliceAI's CNN as published, with 2000 bases of context: 359,043 parameters.
#   python -m platform +experiment=splice_paper_2000 dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults: [splice_paper_80, _self_]

model: {context: 2000}
schedule: {batch_size: 24}
