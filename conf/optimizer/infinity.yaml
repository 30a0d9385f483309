# AdamW as Infinity's transformer has it.
name: adamw
betas: [0.9, 0.97]
clip: 5.0
weight_decay: 0.005
decay_min_axes: 2
no_decay:
  [cfg_uncond, pos_start, lvl_embed, "*.ada_gss", "*.scale_mul_1H11", text_proj_for_sos.mat_q]
