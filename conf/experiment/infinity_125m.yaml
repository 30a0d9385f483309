# @package _global_
# Infinity's 125M model of the scaling study: 125,185,696 parameters.
#   python -m platform +experiment=infinity_125m dataset.root=RECORDS model.tokenizer_from=TOKENIZER \
#       backend.nodes=8 backend.devices=8 backend.microbatches=4
# Not run at this size. The schedule is that of the 2B model's first stage.
defaults: [infinity_2b, _self_]

model: {width: 768, depth: 12, heads: 8}
