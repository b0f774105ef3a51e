"""Beam search, sampling and scoring in static shapes, in the place of fairseq's generators."""
