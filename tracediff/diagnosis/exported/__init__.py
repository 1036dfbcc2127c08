"""Check an export against the module that it was made from.

The only graph is the candidate's, so the replay is mirrored: each of its layers is run on the module's own values.
"""
