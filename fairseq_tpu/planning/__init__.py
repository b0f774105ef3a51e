"""`fairseq-tpu plan`: compile a job for a TPU, without one."""
