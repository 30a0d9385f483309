"""Defines the frozen encoder of Stable Diffusion's VAE, with diffusers' names for its tensors."""
