# JAX, unless the model is a torch module.
defaults: [jax, _self_]
name: null
