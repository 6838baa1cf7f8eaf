"""What every method must do with every proposal, on a model whose evidence is exact."""

from typing import NamedTuple, get_args

import examples
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from examples import LINEAR
from scipy import stats

import platewise as pw
from platewise.inference.methods import ProposalName
from platewise.inference.stochastic import bound_fit
from platewise.inference.stochastic.bounds.bound import Noise
from platewise.inference.stochastic.bounds.draws import at_batch
from platewise.runtime import compilation

DATA = examples.linear_data([1, 3])
LOG_EVIDENCE = examples.linear_posterior(DATA)[0]
DRAWS, STEP = 50_000, 1e-7
METHODS = [
    kind(
        1 if kind is pw.ELBO else 3,
        proposal=proposal,
        covariance="diagonal" if proposal in ("diagonal", "full") else "full",
        steps=400,
    )
    for kind in (pw.ELBO, pw.LocalIW, pw.LocalAIS, pw.GlobalIW, pw.GlobalAIS)
    for proposal in get_args(ProposalName)
]

pytestmark = pytest.mark.usefixtures("double_precision")


def case(method):
    """The gate takes every bound with one proposal, and every proposal with one bound."""
    is_in_gate = method.proposal == "diagonal" or isinstance(method, pw.LocalIW)
    marks = [] if is_in_gate else [pytest.mark.slow]
    return pytest.param(method, id=f"{method.name}-{method.proposal}", marks=marks)


@pytest.fixture(scope="module", params=list(map(case, METHODS)))
def method(request):
    return request.param


def train(method, seed):
    with jax.enable_x64():
        return bound_fit.trained(np.random.default_rng(seed), examples.job(LINEAR, DATA), method)[0]


@pytest.fixture(scope="module")
def trainer(method):
    return train(method, 0)


class Widened(NamedTuple):
    proposal: object

    def given(self, context):
        gaussian = self.proposal.given(context)
        return gaussian._replace(root=1.5 * gaussian.root)

    def moved(self, change, burn_in_weight):
        return Widened(self.proposal.moved(change.proposal, burn_in_weight))


def moved_from_the_optimum(parameters):
    """Widen every Gaussian, so that weights have a variance and gradients a mean."""
    q, schedule, proposal = parameters
    if schedule is not None:
        schedule = schedule._replace(log_step=schedule.log_step - 0.7)
    q = q._replace(mean=q.mean + 0.4, root=1.5 * q.root)
    return parameters._replace(q=q, schedule=schedule, proposal=Widened(proposal))


@pytest.fixture(scope="module")
def draws(trainer):
    """Draws of the bound, and of its plain and its trained derivative in three directions.

    The directions are random changes of q(theta), of the schedule and of the proposal. The plain
    derivative is a finite difference.
    """
    rng, (of_theta, of_z) = np.random.default_rng(1), trainer.objective.num_draws
    noise = Noise(rng.normal(size=(DRAWS, of_theta, 2)), rng.normal(size=(DRAWS, 2, of_z, 2)))
    with jax.enable_x64():
        parameters, batch = at_batch(trainer.state, trainer.batches, 0)
        parameters = moved_from_the_optimum(parameters)
        changes = jax.tree.map(lambda leaf: rng.uniform(size=np.shape(leaf)), parameters)

        def outcome(lengths, noise):
            moved = [
                part and part.moved(jax.tree.map(lambda x, at=at: x * at, change), jnp.zeros(()))
                for part, change, at in zip(parameters, changes, lengths, strict=True)
            ]
            found = trainer.objective.draw(parameters._make(moved), batch, noise)
            return found.surrogate, found.value

        program = compilation.jit(jax.vmap(jax.grad(outcome, has_aux=True), (None, 0)))

        def draw(lengths):
            # In pieces, as an encoder's derivatives for all the draws would take gigabytes.
            pieces = zip(*(np.split(each, 50) for each in noise), strict=True)
            found = [jax.device_get(program(lengths, Noise(*piece))) for piece in pieces]
            return [np.concatenate(each) for each in zip(*found, strict=True)]

        trained, values = draw(np.zeros(3))
        plain = [(draw(step)[1] - values) / STEP for step in STEP * np.eye(3)]
    return values, np.transpose(plain), trained


def test_the_bound_is_below_the_exact_evidence_and_not_far_below(trainer):
    bound, error = bound_fit.measure(np.random.default_rng(2), examples.job(LINEAR, DATA), trainer)
    # Untrained, every one of these bounds is at least ten nats too low.
    assert LOG_EVIDENCE - 2 < bound < LOG_EVIDENCE + 4 * error


def test_the_weights_are_unbiased(draws):
    ratios = np.exp(draws[0] - LOG_EVIDENCE)
    assert stats.sem(ratios) < 0.03
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios)


def test_the_trained_gradient_has_the_mean_of_the_plain_one(draws):
    _, plain, trained = draws
    error = stats.sem(trained - plain)
    assert np.all(np.abs((trained - plain).mean(axis=0)) <= 4 * error + 1000 * STEP)
    assert np.any(np.abs(plain.mean(axis=0)) > 10 * error)


def test_the_same_seed_gives_the_same_result(method, trainer):
    def learned(state):
        leaves = jax.tree.leaves((state.parameters, state.local.parameters))
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    first, again, other = (learned(x.state) for x in (trainer, train(method, 0), train(method, 1)))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
