# SpliceAI's split. Its table marks the paralogs that the test leaves out.
defaults: [genome, _self_]
test: [chr1, chr3, chr5, chr7, chr9]
