"""Chains and purposes each get random numbers of their own."""

import numpy as np

from platewise.inference.job import Roles
from platewise.inference.posterior import nuts
from platewise.montecarlo.streams import stream
from platewise.runtime.executor import Executor


def test_each_purpose_has_a_stream_of_its_own():
    firsts = [stream(0, purpose).random() for purpose in ("a", "b", "a")]
    assert firsts[0] == firsts[2] != firsts[1] != np.random.default_rng(0).random()


def test_each_chain_and_segment_of_nuts_has_a_seed_of_its_own(monkeypatch):
    seeds = []

    def program(_, seed, state, option):
        seeds.append(seed)
        draws = np.random.default_rng(seed).normal(size=(64, 1))
        return state, (draws, draws, np.zeros(64))

    monkeypatch.setattr(nuts, "jit", lambda _: program)
    options = {"latent_size": 1, "max_iterations": 128, "executor": Executor(), "roles": Roles()}
    nuts.sample(np.random.default_rng(0), None, lambda: [None] * nuts.CHAINS, **options)
    assert len(set(seeds)) == len(seeds) == 3 * nuts.CHAINS
