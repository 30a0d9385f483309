"""The runner and the loop that both backends share."""
