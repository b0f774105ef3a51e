"""Speech recognition and translation from filter banks: the task `speech_to_text`."""
