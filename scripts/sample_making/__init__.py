"""The stages of make_sample_models.py: drawing, networks, exporting and quantizing."""
