"""Say where and why a candidate loses accuracy."""
