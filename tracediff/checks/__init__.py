"""What one model or one trace shows by itself."""
