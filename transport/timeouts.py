"""How long the protocol waits before it acts. No timeout frees a page."""

from dataclasses import dataclass, fields

from kvcache import InvalidArgument
from kvcache.timers import seconds


@dataclass(frozen=True)
class Timeouts:
    request_s: float = 300.0  # a request that has not been transferred by then is aborted
    abort_s: float = 2.0  # an abort that has not been answered by then starts a revocation
    retry_s: float = 0.05  # an unanswered message is sent again, at intervals that double up to `check_s`
    check_s: float = 1.0  # how often a session's link is checked, and how long a peer's last word counts as recent
    stall_s: float = 60.0  # a sender closes a session with open grants whose receiver is silent for this long
    idle_s: float = 600.0  # either side drops a session that is unused for this long

    def __post_init__(self) -> None:
        for field in fields(self):
            seconds(getattr(self, field.name), field.name)
        if not self.retry_s <= self.check_s < min(self.stall_s, self.idle_s):
            raise InvalidArgument("timeouts need retry_s <= check_s, and check_s below stall_s and idle_s")
