"""Record the feeds of each onnxruntime session in a user's own program."""
