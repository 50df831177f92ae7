"""Feeds bad input to every parser of ours. Each target takes a seeded `Random` and makes one attempt."""
