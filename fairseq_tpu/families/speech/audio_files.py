"""What an audio file holds."""

import soundfile

SUFFIXES = (".flac", ".wav", ".ogg", ".opus", ".mp3")


def decoded_length(file: soundfile.SoundFile) -> int:
    """An MP3 need not state its length. It is then guessed from the file's size, tags included."""
    if file.format != "MP3":
        return file.frames
    file.seek(0)  # As `soundfile.read` does, which is how fairseq reads it.
    return len(file.read(dtype="float32"))
