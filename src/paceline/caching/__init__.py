"""What stays in a context's memory between requests, and how it is taken back."""
