"""The Transformer, for translation and language models. Other families build on it."""
