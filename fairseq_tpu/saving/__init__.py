"""Checkpoints that appear whole or not at all, on a disk or under a URL."""
