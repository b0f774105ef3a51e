"""wav2vec 2.0: pretraining, and fine-tuning with CTC."""
