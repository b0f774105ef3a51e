"""fairseq's documented commands, and data to run them on."""
