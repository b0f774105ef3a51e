"""HuBERT: predict the unit of each masked frame, and fine-tune with CTC."""
