"""What a verdict or a warning causes: evidence, messages, the kill and the incident."""
