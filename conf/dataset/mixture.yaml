# Several datasets by weight: +dataset@dataset.sources.NAME=text, with dataset.weights.NAME=3.
_target_: twinstep.data.mixture.dataset.Mixture
