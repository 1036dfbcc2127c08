"""Name the cause of a layer's own error."""
