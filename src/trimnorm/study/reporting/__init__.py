"""From a study's records to words, tables and figures, for the page and the terminal."""
