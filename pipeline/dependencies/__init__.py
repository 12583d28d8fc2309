"""What the user's code depends on: its files, its imports, the installed libraries, and what it reads as it runs."""
