# JAX, unless the model is written only in torch.
defaults: [jax, _self_]
name: null
