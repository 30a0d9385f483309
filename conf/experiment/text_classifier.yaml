# @package _global_
# Finetunes DistilBERT on a table with a column of text, for classes or for a number.
#   python -m platform +experiment=text_classifier dataset.root=TABLE dataset.target=COLUMN
defaults:
  - override /model: text_classifier
  - override /dataset: table
  - override /schedule: warmup_cosine

# Classes and regression share only the loss. Add eval/accuracy or eval/rmse to suit the target.
main_metrics: [eval/loss]
model: {pretrained: distilbert/distilbert-base-uncased}
schedule: {steps: 3epochs, batch_size: 16}
optimizer: {lr: 5e-5, weight_decay: 0.01, decay_min_axes: 2, clip: 1.0}
log: {every: 10}
eval: {every: 1epochs}
