"""DLRM, the recommendation model: a family that fairseq lacks, so it is all in one place."""
