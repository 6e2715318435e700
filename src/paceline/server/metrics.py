"""The Prometheus metrics of /metrics, under llama-server's names."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from paceline.engine.results import Metrics, Stats

_PREFIX = "llamacpp:"
_COUNTERS = {
    "prompt_tokens": "Prompt tokens that were computed.",
    "prompt_tokens_cached": "Prompt tokens that were reused.",
    "prompt_seconds": "Time to the first token.",
    "tokens_predicted": "Generated tokens.",
    "tokens_predicted_seconds": "Time from the first token to the last.",
    "n_decode": "Forward passes of the model.",
    "spec_decode_num_draft_tokens": "Draft tokens that were verified.",
    "spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
    "spec_decode_num_drafts": "Steps with a draft.",
}


class ServerMetrics:
    """Token, time and request totals since the server started. They outlast a model's unloading."""

    def __init__(self) -> None:
        self._totals = Counter[str]()
        self._at_last_scrape = Counter[str]()
        self._accepted_by_position = Counter[int]()
        self._max_request_tokens = 0

    def record_reply(self, stats: Stats) -> None:
        tokens = stats.prompt_tokens + stats.generated_tokens
        self._max_request_tokens = max(self._max_request_tokens, tokens)
        for position, acceptance in enumerate(stats.acceptance_by_position):
            self._accepted_by_position[position] += acceptance.accepted
        amounts = {
            "prompt_tokens": stats.prompt_tokens - stats.cached_tokens,
            "prompt_tokens_cached": stats.cached_tokens,
            "prompt_seconds": stats.prompt_seconds,
            "tokens_predicted": stats.generated_tokens,
            "tokens_after_first": max(stats.generated_tokens - 1, 0),
            "tokens_predicted_seconds": stats.decode_seconds,
            "spec_decode_num_draft_tokens": stats.draft_tokens,
            "spec_decode_num_accepted_tokens": stats.draft_accepted_tokens,
            "spec_decode_num_drafts": stats.drafts,
        }
        self._totals.update(amounts)

    def record_unload(self, engine: Metrics) -> None:
        """Add an engine's forward pass counts to the totals, before its model is unloaded."""
        self._totals.update(n_decode=engine.passes, busy_slots=engine.requests_in_passes)

    def collect_counts(self, engine: Metrics | None) -> Counter[str]:
        """Return the server's totals plus the counters of `engine`, which is None if unloaded."""
        if not engine:
            return self._totals.copy()
        return self._totals + Counter(
            n_decode=engine.passes,
            busy_slots=engine.requests_in_passes,
            running=engine.requests_running,
            waiting=engine.requests_waiting,
        )

    def scrape(self, counts: Counter[str]) -> bytes:
        """Format `counts` as Prometheus text. Token rates cover the time since the last scrape."""
        families = list(self._build_families(counts, counts - self._at_last_scrape))
        self._at_last_scrape = counts
        return format_metrics(families)

    def _build_families(self, counts: Counter[str], recent: Counter[str]) -> Iterator[Metric]:
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, description, counts[name])
        by_position = CounterMetricFamily(
            f"{_PREFIX}spec_decode_num_accepted_tokens_per_pos",
            "Accepted draft tokens, by their position in the draft.",
            labels=["position"],
        )
        for position, accepted in sorted(self._accepted_by_position.items()):
            by_position.add_metric([str(position)], accepted)
        yield by_position

        def ratio(counter: Counter[str], numerator: str, denominator: str) -> float:
            return counter[numerator] / counter[denominator] if counter[denominator] else 0

        gauges = {
            "prompt_tokens_seconds": (
                "Prompt tokens a second, since the last scrape.",
                ratio(recent, "prompt_tokens", "prompt_seconds"),
            ),
            "predicted_tokens_seconds": (
                "Generated tokens a second, since the last scrape.",
                ratio(recent, "tokens_after_first", "tokens_predicted_seconds"),
            ),
            "requests_processing": ("Requests in a slot.", counts["running"]),
            "requests_deferred": ("Requests that wait for a slot.", counts["waiting"]),
            "n_tokens_max": ("The most tokens that a request has had.", self._max_request_tokens),
            "n_busy_slots_per_decode": (
                "Requests in a forward pass, on average.",
                ratio(counts, "busy_slots", "n_decode"),
            ),
        }
        for name, (description, value) in gauges.items():
            yield GaugeMetricFamily(_PREFIX + name, description, value)


def format_metrics(families: list[Metric]) -> bytes:
    return generate_latest(_FixedCollector(families))


class _FixedCollector(Collector):
    """A Prometheus collector of metrics that have been computed already."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
