"""What the speech families share: clips, wav2vec 2.0's encoder, the conformer, and CTC."""
