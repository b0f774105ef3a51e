"""XLM: a masked language model over several languages."""
