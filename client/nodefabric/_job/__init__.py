"""A job and its ranks: finding a rank's place, meeting the other ranks, and their endpoints."""
