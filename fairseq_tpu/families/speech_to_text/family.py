from fairseq_tpu.family import Family

FAMILY = Family("speech_to_text")
