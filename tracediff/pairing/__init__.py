"""Decide which tensor of the candidate holds each of the reference's. docs/pairing.md has the rules."""
