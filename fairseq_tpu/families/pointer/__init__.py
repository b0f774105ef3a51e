"""The pointer-generator of fairseq's examples. It is a user dir, and runs as any other does."""
