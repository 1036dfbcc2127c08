"""Arithmetic on arrays that every stage shares."""
