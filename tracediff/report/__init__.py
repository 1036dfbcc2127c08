"""A Report as a terminal table or a file."""
