"""Divides the daemon's descriptors among its users."""

import os
import resource
from collections import Counter
from typing import Final

from fabricd.errors import Refusal

# Shared memory takes a mapping for every two descriptors, and vm.max_map_count allows 65,530 by default.
MOST: Final = 120_000


def is_privileged(uid: int) -> bool:
    return uid in (0, os.geteuid())


class DescriptorQuota:
    """No user may hold more descriptors than remain free, so some are always left for the next user."""

    def __init__(self) -> None:
        self.held: Counter[int] = Counter()  # by uid
        self._limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], MOST)

    def can_spare(self, uid: int, more: int) -> bool:
        """Whether a user may have `more` descriptors for something optional. Stricter than `check`."""
        return 4 * (self.held[uid] + more) <= self._limit - self.held.total() - more

    def check(self, uid: int, more: int) -> None:
        """Raises `Refusal` if the user may not have `more` descriptors."""
        if not is_privileged(uid) and self.held[uid] + more > self._limit - self.held.total() - more:
            raise Refusal(
                f"this user holds {self.held[uid]} of the daemon's {self._limit} descriptors, and the rest "
                "are kept for others. Close some endpoints, or raise the daemon's `nofile` limit",
                "LimitExceeded",
            )
