# @package _global_
# Finetunes ResNet-50 on a folder of pictures, which has a folder for each class.
#   python -m platform +experiment=image_classifier dataset.root=PICTURES
defaults:
  - override /model: image_classifier
  - override /dataset: image_folder
  - override /schedule: warmup_cosine

main_metrics: [eval/accuracy, eval/loss]
model: {pretrained: microsoft/resnet-50}
dataset: {image_size: 224, resize: bicubic}
declared:  # For a plan, add declared.facts.num_classes.
  facts:
    image_size: ["${dataset.image_size}", "${dataset.image_size}"]
    channels: ${dataset.channels}
schedule: {steps: 5epochs, batch_size: 32}
optimizer: {lr: 5e-4, weight_decay: 0.05, decay_min_axes: 2, clip: 1.0}
log: {every: 10}
eval: {every: 1epochs}
