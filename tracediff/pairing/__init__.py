"""Decide which tensor of the candidate holds each of the reference's."""
