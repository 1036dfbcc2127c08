"""Turn files and images into feeds."""
