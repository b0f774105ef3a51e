"""One model for many language pairs, as in mBART-50 and M2M-100."""
