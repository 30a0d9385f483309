# @package _global_
# Infinity's 361M model of the scaling study: 361,633,792 parameters.
#   python -m platform +experiment=infinity_361m dataset.root=RECORDS model.tokenizer_from=TOKENIZER \
#       backend.nodes=8 backend.devices=8 backend.microbatches=4
# Not run at this size. The schedule is that of the 2B model's first stage.
defaults: [infinity_2b, _self_]

model: {width: 1152, depth: 16, heads: 12}
