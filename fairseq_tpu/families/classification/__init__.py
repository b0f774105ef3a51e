"""Classification, regression and ranking, with RoBERTa's or BART's head."""
