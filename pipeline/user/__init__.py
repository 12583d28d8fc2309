"""Find, import and watch the user's own code."""
