# @package _global_
# Finetunes a pretrained language model on documents or chats. For LoRA, add model.lora.rank=16.
#   python -m platform +experiment=language_model_finetune dataset.root=TEXT
# Each step of this model takes seconds on a CPU. docs/huggingface.md has measured results.
defaults:
  - override /model: causal_lm
  - override /dataset: text
  - override /schedule: warmup_cosine

main_metrics: [eval/loss, eval/perplexity]
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
dataset: {length: 256}
declared: {facts: {length: "${dataset.length}"}}
schedule: {steps: 1epochs, batch_size: 8}
optimizer: {lr: 1e-4, weight_decay: 0.01, decay_min_axes: 2, clip: 1.0}
log: {every: 10}
eval: {every: 25%}
