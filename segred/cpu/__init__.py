"""The CPU backend. Nothing here is public."""
