"""RoBERTa and BERT."""
