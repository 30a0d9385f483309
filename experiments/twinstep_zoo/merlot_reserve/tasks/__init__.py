"""Finetunes MERLOT Reserve on VCR and TVQA, and writes the files that their leaderboards take."""
