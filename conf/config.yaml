# `twinstep --help` shows the keys. Their defaults and descriptions are in dataclasses: `Config` in
# twinstep/config/schema.py and those that it names, and the `_target_` of a model or a dataset.
defaults:
  - backend: auto
  - model: null
  - dataset: null
  - schedule: constant
  - optimizer: auto
  - tracker: null
  - override hydra/launcher: local
  - override hydra/sweeper: grid
  - _self_

hydra:
  help:
    header: |
      Twinstep trains what a Hydra composition describes.

        twinstep +experiment=NAME [key=value …]      train, or continue
        twinstep -m +experiment=NAME key=a,b         sweep; add hydra/launcher=slurm for a cluster
        twinstep                                     the other commands
    footer: Hydra's flags, such as --cfg job and --config-dir, are under --hydra-help.
