"""Adaptive input and adaptive softmax, in any model."""
