"""UniTok in Flax NNX. Maps are (batch, height, width, channel), tokens (batch, token, channel)."""
