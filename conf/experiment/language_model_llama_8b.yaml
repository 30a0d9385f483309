# @package _global_
# Finetunes all of Llama 3.1 8B on eight 80 GB cards. Its terms must be accepted on the hub.
#   python -m platform +experiment=language_model_llama_8b dataset.root=TEXT
# Not run at this size.
defaults:
  - override /model: causal_lm
  - override /dataset: text
  - override /schedule: warmup_cosine

main_metrics: [eval/loss, eval/perplexity]
model: {pretrained: meta-llama/Llama-3.1-8B}
dataset: {length: 4096}
declared:
  facts:
    vocab_size: 128256
    length: ${dataset.length}
    pretrained_config:
      name_or_path: meta-llama/Llama-3.1-8B
      model_type: llama
      vocab_size: 128256
      hidden_size: 4096
      intermediate_size: 14336
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 8
      max_position_embeddings: 131072
backend: {devices: 8, sharding: fsdp, precision: bf16, microbatches: 4, activation_checkpointing: true}
schedule: {steps: 1000, batch_size: 64}
optimizer: {lr: 2e-5, betas: [0.9, 0.95], weight_decay: 0.1, decay_min_axes: 2, clip: 1.0}
log: {every: 10}
eval: {every: 250, samples: 512, batch_size: 16}
checkpoint: {every: 250, keep_last: 2}
