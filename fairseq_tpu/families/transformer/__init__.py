"""The Transformer, for translation and language models. The other families build on it."""
