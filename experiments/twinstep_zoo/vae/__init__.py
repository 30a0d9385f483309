"""The encoder of Stable Diffusion's VAE, frozen, with diffusers' names for its tensors."""
