"""The expression graph and its transforms."""
