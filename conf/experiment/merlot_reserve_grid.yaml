# @package _global_
# MERLOT Reserve on GRID's spoken sentences, with clips about as long as a word.
#   python -m platform +experiment=merlot_reserve_grid dataset.root=GRID
# 7 minutes of one CPU core; picks 0.373 of held-out spans out of 50, and 0.059 without the sound.
defaults:
  - override /model: merlot_reserve
  - override /dataset: videos
  - override /schedule: warmup_cosine
  - override /optimizer: merlot_reserve
  - override /backend: lightning

main_metrics: [eval/audio2text_accuracy, eval/audio2text_accuracy_silenced]
dataset: {segment_seconds: 0.65, frame_size: [8, 12], max_speed: 1, takes: 6, held_out: [test-*]}
model:
  output_grid: [2, 2]
  vit_patch_size: 4
  num_segments: 3
  num_segment_groups: 1
  neighbour_text_prob: 0.0
  split_prob: 0.0
  audio_seq_length: 8
  audio_patch_size: 8
  lang_seq_len: 9
  seq_len: 12
  position_unit: 10
  text_span_length: 3
  num_text_spans_to_include: 2
  span_group_size: 16
schedule: {steps: 3000, batch_size: 32}
optimizer: {lr: 2e-3, bias_correction: true, lr_scales: {contrastive_scales: 10}}
