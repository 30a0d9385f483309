"""A UniTok small enough to train in seconds, with every mechanism of the published one."""

TINY = (
    "+experiment=unitok",
    "model={widths:[4,6,16],depth:2,heads:2,drop_path:0.3,code_width:8,codebooks:2,codes:16}",
    "model={embed_dim:8,text:{width:8,vocabulary:600},discriminator:{patch:6},losses:{gan:0.4}}",
    "model.decoded=[1,2]",
    "schedule={steps:10,batch_size:8,phases:{alone:{length:20%},ramp:{length:30%}}}",
    # Adam turns rounding noise into whole steps, unless its epsilon is large.
    "optimizer={eps:1e-3,updates:{disc:{eps:1e-3}}}",
    "eval.samples=20",
    "log.every=1",
)
