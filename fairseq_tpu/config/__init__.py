"""Our flags, and what becomes of fairseq's."""
