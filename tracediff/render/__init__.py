"""Show results in the terminal, or as CSV, JSON, Markdown or HTML."""
