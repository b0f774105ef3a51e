"""Shapes, layouts, packing and padding. This package knows neither fairseq nor XLA."""
