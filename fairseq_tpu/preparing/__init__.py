"""From raw files to the folders that tasks read."""
