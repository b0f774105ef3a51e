"""What the speech families share: clips, their preparation, and the CTC loss."""
