"""The server's counts, under llama-server's names, for Prometheus."""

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
    "n_decode": "Passes of the model.",
    "spec_decode_num_draft_tokens": "Guesses that were checked.",
    "spec_decode_num_accepted_tokens": "Guesses that were right.",
    "spec_decode_num_drafts": "Steps with a draft.",
}


class Ledger:
    """It outlives the model, which may be unloaded and loaded again."""

    def __init__(self) -> None:
        self._totals = Counter[str]()
        self._at_last_scrape = Counter[str]()
        self._accepted_by_position = Counter[int]()
        self._longest = 0

    def record(self, stats: Stats) -> None:
        self._longest = max(self._longest, stats.prompt_tokens + stats.generated_tokens)
        self._accepted_by_position.update(
            dict(enumerate(each.accepted for each in stats.acceptance_by_position))
        )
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

    def retire(self, engine: Metrics) -> None:
        self._totals.update(n_decode=engine.passes, busy_slots=engine.requests_in_passes)

    def counts(self, engine: Metrics | None) -> Counter[str]:
        if not engine:
            return self._totals.copy()
        return self._totals + Counter(
            n_decode=engine.passes,
            busy_slots=engine.requests_in_passes,
            running=engine.requests_running,
            waiting=engine.requests_waiting,
        )

    def scrape(self, counts: Counter[str]) -> bytes:
        families = list(self._families(counts, counts - self._at_last_scrape))
        self._at_last_scrape = counts
        return generate_latest(_Snapshot(families))

    def _families(self, counts: Counter[str], recent: Counter[str]) -> Iterator[Metric]:
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, description, counts[name])
        by_position = CounterMetricFamily(
            f"{_PREFIX}spec_decode_num_accepted_tokens_per_pos",
            "Right guesses, by their place in the draft.",
            labels=["position"],
        )
        for position, accepted in sorted(self._accepted_by_position.items()):
            by_position.add_metric([str(position)], accepted)
        yield by_position

        def ratio(of: Counter[str], amount: str, unit: str) -> float:
            return of[amount] / of[unit] if of[unit] else 0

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
            "requests_deferred": ("Requests that wait for one.", counts["waiting"]),
            "n_tokens_max": ("The most tokens that a request has had.", self._longest),
            "n_busy_slots_per_decode": (
                "Requests in a pass, on average.",
                ratio(counts, "busy_slots", "n_decode"),
            ),
        }
        for name, (description, value) in gauges.items():
            yield GaugeMetricFamily(_PREFIX + name, description, value)


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
