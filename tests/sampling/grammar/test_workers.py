"""No grammar ends the process, or holds up another request."""

import asyncio
import itertools
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from paceline import LLM, DeadEndError, OptionError
from paceline.concurrency import run_cancellable
from paceline.options import RequestOptions
from paceline.sampling.grammar import worker_pool
from paceline.sampling.grammar.matcher import WorkerClient
from paceline.sampling.grammar.sources import requested_grammar
from paceline.sampling.grammar.worker import GrammarError
from support.grammars import END, allowed, byte_matcher, follows
from support.scripted import outcome, plain, scripted_llm

# llguidance computes all of a forced text before it returns a mask.
ENDLESS = "(c{9999}){99999}"
# After any character, it tries each of 2**40 ways to match nothing.
SLOW_PATTERN = r"(?s)." + 40 * "(|)" + r"\1(?!)"


def matcher_of(**options):
    return byte_matcher(requested_grammar(RequestOptions.parse(options)))


def chained_definitions(count):
    chain = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": chain | {f"d{count}": {"const": 1}}}


def chained_rules(count, start, rule):
    links = [rule.format(i, f'"a" r{i + 1}') for i in range(count)]
    return "\n".join([start, *links, rule.format(count, '"b"')])


@pytest.fixture(scope="module")
def llm(tiny):
    with scripted_llm(tiny(), max_tokens=20, seed=1, parallel=2) as llm:
        yield llm


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"json_schema": chained_definitions(1000)}, "[[[]]]"),
        ({"grammar": chained_rules(3000, "start: r0", "r{}: {}")}, "aaa"),
        ({"grammar": chained_rules(10_000, "root ::= r0", "r{} ::= {}")}, "aaa"),
    ],
    ids=["schema", "Lark", "GBNF"],
)
def test_a_long_chain_of_rules_compiles(options, text):
    assert follows(matcher_of(**options), text) == ("json_schema" in options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grammar": chained_rules(100_000, "start: r0", "r{}: {}")}, "nested too deeply"),
        ({"regex": "(" * 20_000 + "a" + ")+" * 20_000}, "Invalid regex"),
    ],
    ids=["Lark", "regex"],
)
def test_a_grammar_that_overflows_the_stack_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        matcher_of(**options)
    assert follows(matcher_of(regex="ab"), "ab")


def test_compiling_is_bounded_in_time(monkeypatch):
    monkeypatch.setattr(worker_pool, "CALL_SECONDS", 0.2)
    with pytest.raises(OptionError, match=r"Invalid regex: it takes more than 0\.2 s"):
        matcher_of(regex=ENDLESS)


def test_a_call_is_bounded_in_memory():
    with pytest.raises(GrammarError, match="more than 2 GiB"):
        worker_pool.base_workers.call(bytes, 3 << 30)


def test_compiling_ends_with_its_client(monkeypatch):
    matcher_of(regex="a")
    monkeypatch.setattr(worker_pool, "CALL_SECONDS", 3600)
    start, started, processes = worker_pool.Worker.start, threading.Event(), []

    def spy(worker, function, *arguments):
        start(worker, function, *arguments)
        if arguments:
            processes.append(worker._process)
            started.set()

    async def leave(executor):
        task = asyncio.ensure_future(run_cancellable(lambda: matcher_of(regex=ENDLESS), executor))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(worker_pool.Worker, "start", spy)
    with ThreadPoolExecutor(1) as executor:
        asyncio.run(leave(executor))
    assert psutil.wait_procs(processes, timeout=5) == (processes, [])


def test_long_calls_take_turns_and_short_ones_pass(monkeypatch):
    monkeypatch.setattr(worker_pool, "_LONG_CALL_SECONDS", 0.05)
    monkeypatch.setattr(worker_pool, "_long_calls", turns := threading.Semaphore(0))
    kill, was_stopped = worker_pool.Worker.kill, threading.Event()
    monkeypatch.setattr(worker_pool.Worker, "kill", lambda w: (kill(w), was_stopped.set()))
    with ThreadPoolExecutor(1) as executor:
        long = executor.submit(worker_pool.base_workers.call, sum, range(20_000_000))
        try:
            assert was_stopped.wait(20)
            assert worker_pool.base_workers.call(sum, range(3)) == 3
            assert not long.done()
        finally:
            turns.release()
        assert long.result() == 20_000_000 * 19_999_999 // 2
    assert turns.acquire(blocking=False)


def test_a_slow_mask_holds_up_only_its_own_request(llm):
    expected = plain(llm, "the")
    slow = llm.stream("the", regex=f"[ab]{ENDLESS}")
    assert next(iter(slow)).text
    assert outcome(llm.generate("the")) == outcome(expected)
    assert llm.metrics.requests_running == 1
    slow.cancel()
    assert slow.result().finish_reason == "cancelled"


def test_a_mask_that_takes_too_long_fails_its_request(llm, monkeypatch):
    llm.generate("the", regex="a")
    monkeypatch.setattr(worker_pool, "CALL_SECONDS", 0.2)
    with pytest.raises(DeadEndError, match=r"takes more than 0\.2 s"):
        llm.generate("the", regex=f"[ab]{ENDLESS}")


def lazily(trigger, regex="[a-z ]{60}"):
    triggers = [{"type": "pattern", "value": trigger}]
    return {"regex": regex, "grammar_lazy": True, "grammar_triggers": triggers}


def test_a_slow_trigger_holds_up_only_its_own_request(llm):
    expected = plain(llm, "the")
    slow = llm.stream("the", **lazily(SLOW_PATTERN))
    assert next(iter(slow)).token_ids
    assert outcome(llm.generate("the")) == outcome(expected)
    assert llm.metrics.requests_running == 1
    slow.cancel()
    assert slow.result().finish_reason == "cancelled"


@pytest.mark.parametrize(
    ("trigger", "error", "message"),
    [
        ("(a", OptionError, "Invalid grammar_triggers: missing"),
        ("((a{999}){999}){999}", OptionError, "Invalid grammar_triggers: it"),
        (SLOW_PATTERN, DeadEndError, r"grammar_triggers has failed: it takes more than 0\.2 s"),
    ],
)
def test_a_trigger_s_faults_end_its_request(llm, monkeypatch, trigger, error, message):
    llm.generate("the", **lazily("never"))
    monkeypatch.setattr(worker_pool, "CALL_SECONDS", 0.2)
    with pytest.raises(error, match=message):
        llm.generate("the", **lazily(trigger))


@pytest.mark.parametrize("kind", ["llama", "mamba"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_slow_calls_and_killed_workers_change_no_token(tiny, monkeypatch, kind, is_lazy):
    options = lazily("(?s).{12}([a-z])") if is_lazy else {"regex": "[a-z ]{60}"}
    wait, calls = WorkerClient._wait, itertools.count()

    def unreliable_wait(client, worker):
        number = next(calls)
        if number % 7 == 3 and not client._is_retry:
            worker._process.kill()
            worker._process.wait(20)
        return number % 5 != 4 and wait(client, worker)

    with scripted_llm(tiny(kind), max_tokens=40, seed=1, top_logprobs=2) as llm:
        prompt = llm.tokenize("the and of")
        expected = plain(llm, prompt, **options)
        assert expected.token_ids != plain(llm, prompt).token_ids
        llm.script.follow(prompt, expected.token_ids, wrong=range(4, 200, 5))
        monkeypatch.setattr(WorkerClient, "_wait", unreliable_wait)
        reply = llm.generate(prompt, **options)
    assert outcome(reply) == outcome(expected)
    assert reply.stats.draft_accepted_tokens
    assert next(calls) > 14


def test_a_draft_that_leads_into_a_slow_mask_does_not_change_the_reply():
    matcher = matcher_of(regex=f"x(a{ENDLESS}|bb)")
    matcher.consume(list(b"x"))
    assert matcher.mask_after(list(b"b"))
    assert matcher.mask_after(list(b"a")) is None
    assert follows(matcher, "bb")


def test_an_accepted_draft_needs_no_more_worker_calls(monkeypatch):
    matcher = matcher_of(regex="[ab][cd][ef]")
    assert matcher.mask_after(list(b"bd"))
    assert matcher.mask_after(list(b"ac"))
    monkeypatch.setattr(worker_pool.Worker, "start", None)
    assert not follows(matcher, "ac")
    assert allowed(matcher) == list(b"ef")


@pytest.mark.parametrize("seed", range(5))
def test_masks_are_the_same_with_drafts_and_with_a_change_of_worker(seed):
    item = {"properties": {"ab": {"enum": ["ab", "abab", 11]}, "b": {"maxLength": 2}}}
    schema, generator = {"type": "array", "items": item | {"type": "object"}}, random.Random(seed)
    reference, with_drafts = (matcher_of(json_schema=schema | {"minItems": 9}) for _ in range(2))
    tokens, masks = [], []
    while len(tokens) < 100 and (listed := allowed(reference)) != [END]:
        masks.append(reference.mask())
        tokens.append(generator.choice(listed[-4:] if generator.random() < 0.5 else listed))
        reference.consume(tokens[-1:])
    for position, token in enumerate(tokens):
        assert with_drafts.mask() == masks[position]
        if generator.random() < 0.1:
            with_drafts.release()
        elif generator.random() < 0.5:
            with_drafts.mask_after(
                [*tokens[position : position + generator.randrange(4)], ord('"')]
            )
        with_drafts.consume([token])


def test_another_worker_takes_over_in_mid_reply():
    matcher = matcher_of(regex="[ab]{2}c")
    assert not follows(matcher, "ab")
    matcher.release()
    assert follows(matcher_of(regex="z"), "z")
    assert allowed(matcher) == list(b"c")


def test_requests_reuse_workers(llm, monkeypatch):
    llm.generate("the", json_schema={"const": 0})
    monkeypatch.setattr(worker_pool.Worker, "fork", None)
    replies = [llm.generate("the", json_schema={"const": n}).text for n in range(1, 4)]
    assert replies == ["1", "2", "3"]


def test_workers_end_with_their_model(tiny):
    matcher_of(grammar='root ::= "a"')
    before = set(psutil.Process().children(recursive=True))
    with LLM(tiny()) as llm:
        llm.generate("the", regex="a")
        own = list(set(psutil.Process().children(recursive=True)) - before)
    assert own
    assert psutil.wait_procs(own, timeout=20)[1] == []


def test_workers_end_with_a_program_that_is_killed():
    program = (
        "from paceline.sampling.grammar.worker_pool import base_workers as pool;"
        "worker = pool.take(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(workers) == 2
    _, left = psutil.wait_procs(workers[1:], timeout=20)  # the first may find no init to reap it
    assert not left


def test_a_worker_loads_no_library_with_threads_of_its_own():
    modules = worker_pool.base_workers.call(eval, "list(__import__('sys').modules)")
    assert "llguidance" in modules
    assert {"numpy", "paceline_libs"}.isdisjoint(modules)


def test_a_forked_program_has_workers_of_its_own():
    program = (
        "import os; from paceline.sampling.grammar.worker_pool import base_workers as pool;"
        "first = pool.call(os.getpid); child = os.fork(); child and os.waitpid(child, 0);"
        "print(pool.call(os.getpid) == first)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["False", "True"]


def test_a_worker_that_has_died_is_replaced():
    matcher_of(regex="a")
    workers = psutil.Process().children(recursive=True)
    workers = [each for each in workers if "worker.serve" in " ".join(each.cmdline())]
    for worker in reversed(workers):
        worker.kill()
        worker.wait(20)
    assert follows(matcher_of(grammar='root ::= "again"'), "again")


def test_an_object_of_many_optional_properties_can_be_written_to_its_end():
    schema = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(510)}}
    text = json.dumps({"p0": 1, "p1": 2, "p509": 3})
    assert follows(matcher_of(json_schema=schema), text)
