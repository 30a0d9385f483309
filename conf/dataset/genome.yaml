_target_: twinstep_zoo.splice.Genome
fasta: ???
annotation: ???
