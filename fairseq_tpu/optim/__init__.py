"""fairseq's optimizers as functions of tensors, and their state in fairseq's own format."""
