"""Holds the model and the data. Neither imports Twinstep."""
