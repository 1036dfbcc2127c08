"""Put results before the user: terminal, CSV, JSON, Markdown, HTML, exports and the bundle."""
