"""Raw memory and the few containers that Python cannot make fast."""
