"""UniTok in torch. Maps are (batch, height, width, channel), and tokens (batch, token, channel)."""
