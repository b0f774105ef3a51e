from fairseq_tpu.family import Family

FAMILY = Family("hubert")
