"""Adapters for the arrays of other frameworks. Each is imported when such an array first arrives."""
