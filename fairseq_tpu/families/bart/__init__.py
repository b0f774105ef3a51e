"""BART and mBART: denoising, and fine-tuning for translation."""
