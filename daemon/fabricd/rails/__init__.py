"""The kinds of rail, and what they share."""
