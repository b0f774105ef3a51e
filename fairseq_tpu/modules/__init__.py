"""Static, shardable forwards, applied to a copy of the model as an ordered list of passes."""
