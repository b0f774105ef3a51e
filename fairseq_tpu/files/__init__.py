"""Read the files that users give us, however they were saved."""
