"""A renderer for each target language. Only these spell a target's syntax."""
