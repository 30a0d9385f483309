# Six epochs at the peak rate, which is then halved for each further epoch.
steps: 10epochs
phases:
  steady: {length: 6epochs}
  decay: {length: rest, knobs: {lr: {shape: staircase, from: 0.5, factor: 0.5, every: 1epoch}}}
