"""The trainer patch: data loading, the update, meters, RAWLOSS and checkpoints."""
