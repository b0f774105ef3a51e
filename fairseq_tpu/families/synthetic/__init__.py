"""fairseq's benchmark tasks."""
