"""Translation with a loss that pulls attention towards given word alignments."""
