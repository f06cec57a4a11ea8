"""Plain records to self-contained HTML pages, and to files for a paper."""
