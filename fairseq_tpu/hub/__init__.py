"""Weights to and from Hugging Face's transformers. Each family's table is in its `hub.py`."""
