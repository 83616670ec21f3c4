"""Which replica a request goes to."""

from collections.abc import Sequence

from outrider_router.scheduler.request import Request
from outrider_router.scheduler.scheduler import Scheduler

# A replica is much busier if it has so many times the requests of the idlest, and so many more.
_BUSIER_TIMES, _BUSIER_BY = 1.5, 16
_TOKENS_A_REQUEST = 32  # so that a chat template's few common tokens decide nothing
# Pools evict at the same age, as one joint pool would, only if they take in the same number of
# tokens. One may lead by this share of itself; each token more counts for a part of one to compute.
_FREE_LEAD, _LEAD_WEIGHT = 1 / 16, 1 / 8


class Balancer:
    """The replica with the least to compute, among those that are not much busier."""

    def __init__(self) -> None:
        self._taken_tokens: dict[Scheduler, int] = {}

    def choose(self, request: Request, replicas: Sequence[Scheduler]) -> Scheduler:
        if len(replicas) == 1:
            self._taken_tokens.clear()
            return replicas[0]
        # One that has been away starts level with the others.
        least = min((self._taken_tokens[r] for r in replicas if r in self._taken_tokens), default=0)
        taken = self._taken_tokens = {r: self._taken_tokens.get(r, least) - least for r in replicas}
        most_requests = _BUSIER_TIMES * min(r.request_count for r in replicas) + _BUSIER_BY
        fresh = {
            replica: len(request.tokens) - replica.cached_tokens(request)
            for replica in replicas
            if replica.request_count < most_requests
        }

        def cost(replica: Scheduler) -> tuple[float, int]:
            lead = max(taken[replica] - _FREE_LEAD * replica.capacity_tokens, 0)
            others = _TOKENS_A_REQUEST * replica.request_count
            return fresh[replica] + _LEAD_WEIGHT * lead + others, taken[replica]

        chosen = min(fresh, key=cost)
        taken[chosen] += fresh[chosen]
        return chosen
