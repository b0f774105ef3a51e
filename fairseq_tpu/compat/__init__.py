"""fairseq 0.12.2 on today's Python, NumPy and torch."""
