"""What code for a GPU does without a thought, made to work in a trace. `table.py` has the rules."""
