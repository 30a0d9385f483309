seed: 0
backend:
  name: lightning
  accelerator: auto
  devices: 1
  nodes: 1
  processes: null
  sharding: ddp
  shards: null
  precision: fp32
  deterministic: null
  microbatches: 1
  activation_checkpointing: false
  compile: null
  ema_on_cpu: false
model:
  _target_: toy.Toy
  width: 8
  hidden: 7
  depth: 2
  dropout: 0.0
  across_batch: false
  poisoned: []
  delay: 0.0
  eval_delay: 0.0
  fault: null
  note: ''
dataset:
  _target_: toy.Points
  train: 96
  val: 101
  file: null
  workers: 0
schedule:
  steps: 20
  batch_size: 16
  phases:
    warmup:
      length: 20%
      knobs:
        lr:
          shape: linear
          from: 0.1
          to: 1.0
      freeze:
      - blocks.0
    main:
      length: rest
    finetune:
      length: 40%
      knobs:
        lr:
          shape: cosine
          to: 0.1
        contrast:
          shape: linear
          to: 0.3
        critic_lr:
          shape: linear
          from: 0.5
          to: 1.0
      start:
      - critic
  rounding: nearest
optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0.1
  decay_to: zero
  clip: 0.05
  betas:
  - 0.9
  - 0.95
  eps: 0.0001
  bias_correction: true
  momentum: 0.0
  options: {}
  no_decay: []
  decay_min_axes: 2
  lr_scales:
    stem: 0.5
  ema: 0.9
  updates:
    critic:
      name: adamw
      lr: 0.02
      weight_decay: 0.0
      decay_to: zero
      clip: 0.05
      betas:
      - 0.9
      - 0.95
      eps: 0.0001
      bias_correction: true
      momentum: 0.0
      decay_min_axes: 0
      parameters:
      - critic
      method: criticise
init_from: null
init:
  weights: auto
  rename: {}
  skip: []
  moments: false
needs: {}
declared:
  examples: null
  facts: {}
log:
  every: 1
  profile: null
  peak_flops: null
eval:
  every: null
  samples: null
  quick_every: null
  quick_samples: 256
  batch_size: null
  variants: null
  evaluators: {}
checkpoint:
  every: null
  every_minutes: 30.0
  before_eval_seconds: 60.0
  dir: null
  keep_last: 1
  keep_every: null
  keep_phase_ends: false
  keep_best: null
  best_is: min
tracker:
  wandb: false
  tensorboard: false
  project: null
  entity: null
  name: null
  notes: null
  tags: []
  mode: null
callbacks: {}
run:
  experiment: toy_gan
  root: /tmp/project/runs
  dir: /tmp/formats/lightning
  stop_at: 15
  accept_changes: false
  resume_from: null
  fresh: false
  trust: []
  max_nonfinite: 10
  stall_minutes: 60.0
  signal_seconds: 60.0
  check_gradients: false
