"""Measure what routing costs: a server of several models against a server of one.

    .venv/bin/python -m benchmarks.router

The two sides of a pair are the same process, which gets one request through the router and the
other on its own socket. So the difference between two processes does not hide that of the route.
"""

import json
import statistics
import time

import httpx2
import psutil

from benchmarks.common import DRAFT, TARGET, build_parser, paceline_server

_PAIRS = 41
_REQUEST = {
    "prompt": "Once upon a time",
    "n_predict": 48,
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "spec_n_max": 0,  # a chunk for every token, and no drafter that learns the reply
}


def time_reply(client: httpx2.Client, model: str) -> tuple[float, float]:
    """Return the seconds to a stream's first token, and from there to its last."""
    started = time.perf_counter()
    with client.stream("POST", "/completion", json=_REQUEST | {"model": model}) as response:
        lines = response.raise_for_status().iter_lines()
        events = [(time.perf_counter(), line) for line in lines if line.startswith("data:")]
    times = [seconds for seconds, line in events if json.loads(line[5:])["content"]]
    return times[0] - started, times[-1] - times[0]


def connect_directly(router: psutil.Process) -> httpx2.Client:
    """Connect to the private socket of the router's only process."""
    [child] = router.children()
    path = next(each.laddr for each in child.net_connections("unix") if each.laddr)
    return httpx2.Client(base_url="http://localhost", transport=httpx2.HTTPTransport(uds=path))


def main() -> None:
    build_parser(__doc__).parse_args()
    print("| Model | Decoding, routed over direct | First token, later by |\n|---|--:|--:|")
    with (
        paceline_server(TARGET, DRAFT, "--models-max", "1") as (url, router),
        httpx2.Client(base_url=url, timeout=600) as routed,
    ):
        for model in (TARGET, DRAFT):
            time_reply(routed, model)
            ratios, delays = [], []
            with connect_directly(router) as direct:
                for index in range(_PAIRS):
                    order = (routed, direct) if index % 2 else (direct, routed)
                    times = {client: time_reply(client, model) for client in order}
                    delays.append(times[routed][0] - times[direct][0])
                    ratios.append(times[direct][1] / times[routed][1])
            ratio, delay = statistics.median(ratios), 1000 * statistics.median(delays)
            print(f"| {model} | {ratio:.3f} | {delay:.1f} ms |", flush=True)


if __name__ == "__main__":
    main()
