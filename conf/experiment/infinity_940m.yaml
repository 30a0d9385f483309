# @package _global_
# Infinity's 940M model of the scaling study: 940,944,832 parameters.
#   python -m platform +experiment=infinity_940m dataset.root=RECORDS model.tokenizer_from=TOKENIZER \
#       backend.nodes=8 backend.devices=8 backend.microbatches=4
# Not run at this size. The schedule is that of the 2B model's first stage.
defaults: [infinity_2b, _self_]

model: {width: 1536, depth: 24, heads: 16}
