"""Build the attachment for a bug ticket."""
