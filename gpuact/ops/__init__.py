"""What an op is, and the ops themselves."""
