"""A job and its ranks: finding a rank's place, meeting the other ranks, and a rank's endpoint.

`place` reads the launcher's variables, `claim` decides whether this process is the rank, `joining` exchanges
addresses, and `launcher` reports to `fabricctl run`. `blocking` and `asynchronous` add collectives to an
endpoint.
"""
