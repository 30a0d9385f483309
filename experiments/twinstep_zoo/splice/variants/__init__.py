"""Scores how the variants of a VCF change splicing, as SpliceAI 1.3.1 does."""
