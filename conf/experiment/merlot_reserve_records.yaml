# @package _global_
# A small MERLOT Reserve on the original's pretraining TFRecords, to try them out on one machine.
#   python -m platform +experiment=merlot_reserve_records dataset.root=RECORDS \
#       model.tokenizer=lowercase_encoder.json
# Run only on synthetic records. The published presets take dataset=merlot_records too.
defaults:
  - override /model: merlot_reserve
  - override /dataset: merlot_records
  - override /schedule: warmup_cosine
  - override /optimizer: merlot_reserve

main_metrics: [eval/imgs_to_audio_accuracy, eval/audio2text_accuracy]
model:
  vocab_size: 32768
  output_grid: [4, 6]
  vit_patch_size: 16
  audio_seq_length: 60
  num_segments: 16
  position_unit: 128
  lang_seq_len: 96
  seq_len: 144
  text_span_length: 15
  text_span_budget: 8
  num_text_spans_to_include: 24
schedule:
  steps: 2000
  batch_size: 8
  phases:
    warmup: {length: 10%}
optimizer: {lr: 1e-3, lr_scales: {contrastive_scales: 5}}
eval: {samples: 256}
log: {every: 10}
declared:
  examples: 2362 # one of the published files
  facts: {segment_seconds: 5.0, frame_size: [288, 512], spectrogram_frames: 188, prose: true}
