"""Speech corpora, one file for each layout."""
