# The tokenizer trains alone, and then against a discriminator whose weight ramps up as its blur fades.
rounding: none
phases:
  warmup:
    length: 1%
    knobs: {lr: {from: 0.0, to: 1.0}, disc_lr: 0.0}
  alone:
    length: 36.5%
    knobs: {lr: {shape: cosine, from: 1.0, to: 0.1, over: rest, stretch: -1}}
  ramp:
    length: 3%
    start: [disc]
    knobs: {disc_lr: {to: 1.0}, gan_ramp: {to: 1.0}, blur: {to: 0.5}}
  adversarial:
    length: rest
    knobs:
      disc_lr: {shape: cosine, to: 0.1, stretch: -1}
      blur: {to: 0.0, over: "${schedule.phases.ramp.length}"}
