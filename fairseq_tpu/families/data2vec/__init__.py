"""data2vec on speech, whose model is in the user dir `examples/data2vec` of fairseq."""
