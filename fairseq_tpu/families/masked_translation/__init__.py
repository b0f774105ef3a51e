"""Translation of all words at once: the CMLM, and the plain non-autoregressive Transformer."""
