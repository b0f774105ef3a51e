"""What runs on the host ahead of an update: from a data set to groups of batches."""
