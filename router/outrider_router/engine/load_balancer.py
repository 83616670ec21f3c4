"""Cache-aware load balancing among data-parallel replicas."""

from collections.abc import Sequence

from outrider_router.scheduler.encoder_scheduler import AnyScheduler
from outrider_router.scheduler.request import Request

# A replica is much busier if it has so many times the requests of the idlest, and so many more.
_BUSIER_TIMES, _BUSIER_BY = 1.5, 16
_TOKENS_PER_REQUEST = 32  # so that a chat template's few common tokens decide nothing
# The replicas' caches evict at the same age, as one joint cache would, only if they prefill equally
# many tokens. One may be ahead by this share of its cache; each token beyond costs this weight.
_FREE_LEAD, _LEAD_WEIGHT = 1 / 16, 1 / 8


class LoadBalancer:
    """Chooses the replica with the least to prefill, among those not much busier than others."""

    def __init__(self) -> None:
        self._prefilled_tokens: dict[AnyScheduler, int] = {}

    def choose(self, request: Request, replicas: Sequence[AnyScheduler]) -> AnyScheduler:
        if len(replicas) == 1:
            self._prefilled_tokens.clear()
            return replicas[0]
        # One that has been away starts level with the others.
        least = min(
            (self._prefilled_tokens[r] for r in replicas if r in self._prefilled_tokens), default=0
        )
        prefilled = self._prefilled_tokens = {
            r: self._prefilled_tokens.get(r, least) - least for r in replicas
        }
        max_requests = _BUSIER_TIMES * min(r.request_count for r in replicas) + _BUSIER_BY
        uncached = {
            replica: len(request.tokens)
            - replica.cached_tokens(request)
            + replica.tokens_to_encode(request)
            for replica in replicas
            if replica.request_count < max_requests
        }

        def cost(replica: AnyScheduler) -> tuple[float, int]:
            lead = max(prefilled[replica] - _FREE_LEAD * replica.capacity_tokens, 0)
            others = _TOKENS_PER_REQUEST * replica.request_count
            return uncached[replica] + _LEAD_WEIGHT * lead + others, prefilled[replica]

        chosen = min(uncached, key=cost)
        prefilled[chosen] += uncached[chosen]
        return chosen
