"""The `fairseq-tpu` command."""
