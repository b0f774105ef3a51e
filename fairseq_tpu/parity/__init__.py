"""`fairseq-tpu parity`: whether two runs trained the same model."""
