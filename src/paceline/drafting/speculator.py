"""Running the drafters under a controller.

Drafts grow a position at a time. The drafters vote on each, cheapest first, and all continue from
the winner. So a draft model is asked only where the cheap drafters are in doubt, and they can take
over again from its guess.
"""

import logging
import operator
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.drafting.calibration import Ballot, Calibration
from paceline.drafting.chain import Chain
from paceline.drafting.controller import Controller
from paceline.drafting.protocol import (
    Draft,
    Drafter,
    DraftRequest,
    HiddenStates,
    Verdict,
)
from paceline.native.arrays import State, Tokens
from paceline.native.cells import text_of
from paceline.native.hidden import Tap

logger = logging.getLogger(__name__)

_SHORT_BACKLOG = 8  # tokens that a drafter reads along with its next guess


class Speculator:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        controller: Controller,
        vocabulary_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._drafters = {drafter.name: drafter for drafter in drafters}
        self._taps = {each.name: tuple(each.hidden_layers) for each in drafters}
        self.needs_hidden = any(self._taps.values())
        self._controller = controller
        self._vocabulary_size = vocabulary_size
        self._clock = clock
        self._calibration = Calibration()
        self._in_drafters = self._learning = 0.0  # seconds of the latest step

    def draft(self, chains: Sequence[Chain], required: int, room: int) -> None:
        """Fill the chains with at most `room` guesses, for a pass that has `required` tokens."""
        started, self._in_drafters = self._clock(), 0.0
        growing = [chain for chain in chains if chain.limit > 0]
        if not growing or room <= 0 or not self._controller.begin(chains, required, room):
            return
        self._for_each(self._catch_up, growing)
        while growing:
            for chain in growing:
                chain.ballots.append(Ballot(self._calibration, chain.request.sampler.is_greedy))
            self._for_each(self._ask, growing)
            growing = [c for c in growing if c.extend() and self._controller.continues(c)]
        self._controller.prune(chains, room)
        seconds = self._clock() - started - self._in_drafters
        self._controller.record_deciding(seconds + self._learning)

    def observe(self, chain: Chain, verdict: Verdict, generated: list[int]) -> None:
        chain.settle(generated)
        self._for_each(_observe, chain, verdict)

    def observe_hidden(
        self,
        request: DraftRequest,
        names: Collection[str],
        states: Callable[[Sequence[Tap]], HiddenStates],
    ) -> None:
        def give(name: str, drafter: Drafter) -> None:
            if name in names and (taps := self._taps[name]) and len((own := states(taps)).rows):
                drafter.observe_hidden(request, own)

        self._for_each(give)

    def record_pass(self, chains: Sequence[Chain], generated: int, seconds: float) -> None:
        if any(chain.bounds.drafters for chain in chains):
            started = self._clock()
            self._controller.record_pass(chains, generated, seconds)
            self._learning = self._clock() - started

    def record_prompt(self, tokens: int, seconds: float) -> None:
        self._controller.record_prompt(tokens, seconds)

    def release(self, request: DraftRequest) -> None:
        self._controller.release(request)
        self._for_each(lambda _, drafter: drafter.release(request))

    def export_states(self, sequence: int, tokens: Tokens) -> dict[str, State]:
        states = {}

        def export(name: str, drafter: Drafter) -> None:
            if state := drafter.export_state(sequence, self._as_seen_by(name, tokens)):
                states[name] = np.frombuffer(state, np.uint8)

        self._for_each(export)
        return states

    def import_states(self, sequence: int, states: Mapping[str, State]) -> None:
        def restore(name: str, drafter: Drafter) -> None:
            if name in states:
                drafter.import_state(sequence, states[name].tobytes())

        self._for_each(restore)

    def copy_states(self, source: int, target: int, tokens: Tokens) -> None:
        def copy(name: str, drafter: Drafter) -> None:
            drafter.copy_state(source, target, self._as_seen_by(name, tokens))

        self._for_each(copy)

    def _as_seen_by(self, name: str, tokens: Tokens) -> Tokens:
        """Hidden states go by a slot's cells, and all other drafters know only its text."""
        return tokens if self._taps[name] else text_of(tokens)

    def _catch_up(self, name: str, drafter: Drafter, chains: Sequence[Chain]) -> None:
        for chain in chains:
            if name not in chain.bounds.drafters:
                continue
            backlog = drafter.backlog(chain.request)
            if backlog > _SHORT_BACKLOG and (
                tokens := self._controller.reading(name, chain.request, backlog)
            ):
                started = self._clock()
                drafter.catch_up(chain.request, tokens)
                self._in_drafters += (seconds := self._clock() - started)
                self._controller.record_reading(name, tokens, seconds)
                backlog -= tokens
            if backlog <= _SHORT_BACKLOG:
                chain.ready.add(name)

    def _ask(self, name: str, drafter: Drafter, growing: list[Chain]) -> None:
        chains = []
        for chain in growing:
            if name in chain.ready:
                chains.append(chain)
            elif not chain.links and name in chain.bounds.drafters:
                self._controller.record_opening(name, chain)
        if not chains or not (chains := self._controller.select(name, chains)):
            return
        before, drafts = [], []
        for chain in chains:
            before.append(chain.ballots[-1].probability)
            drafts.append(Draft(chain.request, chain.tokens))
        started = self._clock()
        guesses = drafter.propose(drafts)
        self._in_drafters += (seconds := self._clock() - started)
        for chain, guess in zip(chains, guesses, strict=True):
            if guess is None:
                continue
            token, confidence = operator.index(guess[0]), min(float(guess[1]), 1.0)
            is_usable = 0 <= token < self._vocabulary_size and confidence >= chain.bounds.p_min
            if is_usable and chain.allows(token):
                chain.ballots[-1].add(name, token, confidence)
        self._controller.record_guesses(name, chains, before, seconds)

    def _for_each(self, action: Callable[..., None], *arguments: Any) -> None:
        """Call it with each drafter's name and itself. One that fails must not take the reply with
        it."""
        for name, drafter in self._drafters.items():
            try:
                action(name, drafter, *arguments)
            except BaseException as error:
                # A new dictionary, as this loop is still in the old one.
                self._drafters = {n: d for n, d in self._drafters.items() if n != name}
                logger.warning("The drafter %s failed, and is switched off: %r", name, error)
                logger.debug("Its traceback:", exc_info=True)


def _observe(name: str, drafter: Drafter, chain: Chain, verdict: Verdict) -> None:
    if name in chain.bounds.drafters:
        drafter.observe(chain.request, verdict)
