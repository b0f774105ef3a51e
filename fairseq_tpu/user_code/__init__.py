"""Tell what a user's code reads and changes, so that a trace of it can be replayed safely."""
