"""`fairseq-tpu vocab`: add languages and pieces to a model, or trim it to a corpus."""
