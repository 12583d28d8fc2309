"""Give an engine its verdict, and advise on one that has failed."""
