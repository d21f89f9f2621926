"""Statistics of a cache, a worker and the monitors, for Prometheus. They hold no tokens, namespaces or request ids."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from kvcache import KVCache, Unavailable
from kvfence.worker import Worker

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

    from kvfence.monitors import Monitors

_Sample = tuple[str, dict[str, str], float]
_FAMILIES = {
    "hit_tokens": ("counter", "Prompt tokens that a tier supplied."),
    "missed_tokens": ("counter", "Prompt tokens that a tier did not supply, by reason."),
    "read_bytes": ("counter", "Bytes read from a tier."),
    "written_bytes": ("counter", "Bytes written to a tier."),
    "skipped_writes": ("counter", "Writes to a tier that were dropped or cut short, by reason."),
    "waits": ("counter", "Loads and prefetches from a tier."),
    "wait_seconds": ("counter", "Time from their start until the scheduler saw their end."),
    "pages": ("gauge", "Pages by state."),
    "oldest_draining_seconds": ("gauge", "How long the oldest draining page has waited for proof."),
    "transfers": ("counter", "Transfers by outcome."),
    "open_transfers": ("gauge", "Transfers that are running, or have failed and wait for proof."),
    "revocations": ("counter", "Revocations started."),
    "bad_messages": ("counter", "Malformed control messages dropped."),
    "peers": ("gauge", "Peers by link."),
}
_MONITOR_FAMILIES = {
    "watched_requests": ("counter", "Requests that the monitors have watched."),
    "alarms": ("counter", "Requests that tripped a monitor."),
    "monitor_enabled": ("gauge", "1 if the monitor can trip: it has its calibration or vocabulary."),
}


class Metrics:
    """Call `update` from the thread that owns the cache. A scrape reads the last update, and never the cache."""

    def __init__(self, source: KVCache | Worker, registry: "CollectorRegistry | None" = None) -> None:
        self._worker = source if isinstance(source, Worker) else None
        self._cache = source.cache if isinstance(source, Worker) else source
        self.update()
        _register(self, registry)

    def update(self) -> None:
        self._samples = list(self._sample())

    def collect(self) -> Iterator["Metric"]:
        return _metrics(_FAMILIES, self._samples)

    def _sample(self) -> Iterator[_Sample]:
        for name, stats in self._cache.tier_stats().items():
            tier = {"tier": name}
            yield "hit_tokens", tier, stats.hit_tokens
            yield from _by("missed_tokens", tier, "reason", stats.missed_tokens)
            if name != "device":
                yield "read_bytes", tier, stats.bytes_read
                yield "written_bytes", tier, stats.bytes_written
                yield from _by("skipped_writes", tier, "reason", stats.skipped_writes)
                yield "waits", tier, stats.waits
                yield "wait_seconds", tier, stats.wait_s
            if stats.pages is not None and stats.oldest_draining_s is not None:
                yield from _by("pages", tier, "state", asdict(stats.pages))
                yield "oldest_draining_seconds", tier, stats.oldest_draining_s
        if self._worker is not None:
            transfers = self._worker.stats()
            yield from _by("transfers", {}, "outcome", {"completed": transfers.completed, "failed": transfers.failed})
            yield "open_transfers", {}, transfers.open
            yield "revocations", {}, transfers.revocations
            yield "bad_messages", {}, transfers.bad_messages
            yield from _by("peers", {}, "link", Counter(transfers.links.values()))


class MonitorMetrics:
    """It needs no `update`: a scrape only reads counters, in a dict whose keys never change."""

    def __init__(self, monitors: "Monitors", registry: "CollectorRegistry | None" = None) -> None:
        self._monitors = monitors
        _register(self, registry)

    def collect(self) -> Iterator["Metric"]:
        return _metrics(_MONITOR_FAMILIES, self._sample())

    def _sample(self) -> Iterator[_Sample]:
        alarms, enabled = self._monitors.num_alarms, self._monitors.enabled
        yield "watched_requests", {}, self._monitors.num_watched
        yield from _by("alarms", {}, "monitor", alarms)
        yield from _by("monitor_enabled", {}, "monitor", {name: int(name in enabled) for name in alarms})


def _register(collector: Metrics | MonitorMetrics, registry: "CollectorRegistry | None") -> None:
    try:
        from prometheus_client import REGISTRY
    except ImportError:
        raise Unavailable("metrics need prometheus-client: pip install '.[metrics]'") from None
    (registry or REGISTRY).register(collector)


def _metrics(kinds: Mapping[str, tuple[str, str]], samples: Iterable[_Sample]) -> Iterator["Metric"]:
    from prometheus_client import Metric

    families = {name: Metric(f"kvfence_{name}", text, kind) for name, (kind, text) in kinds.items()}
    for name, labels, value in samples:
        family = families[name]
        family.add_sample(family.name + ("_total" if family.type == "counter" else ""), labels, value)
    return iter(families.values())


def _by(name: str, labels: dict[str, str], label: str, values: Mapping[str, int]) -> Iterator[_Sample]:
    return ((name, {**labels, label: key}, value) for key, value in values.items())
