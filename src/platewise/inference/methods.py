"""The methods that a user can ask for, and their options."""

import dataclasses
from typing import Any, ClassVar, Literal, get_args

from platewise.errors import ModelError, require_choice, require_positive, require_whole_number

ProposalName = Literal["diagonal", "full", "affine", "amortised", "laplace"]
"""The registry of proposals: each is the module of that name in `stochastic.proposals`."""

Covariance = Literal["full", "diagonal"]


@dataclasses.dataclass(frozen=True)
class Method:
    """A lower bound on the evidence, to be maximised and not corrected. It is not made directly.

    Attributes:
        particles: K, the number of importance draws or of annealing steps.
        proposal: Each group's Gaussian q(z | theta).
        covariance: That of q(theta).
        steps: The number of gradient steps. By default, training stops when the bound does.
    """

    name: ClassVar[str]
    annealed: ClassVar[bool] = False
    local: ClassVar[bool] = True

    particles: int = 16
    _: dataclasses.KW_ONLY
    proposal: ProposalName = "diagonal"
    covariance: Covariance = "full"
    steps: int | None = None

    def __post_init__(self) -> None:
        require_whole_number("particles", self.particles, least=1, most=4096)
        if self.steps is not None:
            require_whole_number("steps", self.steps, least=1)
        for option, kind in (("proposal", ProposalName), ("covariance", Covariance)):
            require_choice(option, getattr(self, option), get_args(kind))


@dataclasses.dataclass(frozen=True)
class ELBO(Method):
    """The evidence lower bound: one draw of theta, and one of each group's z."""

    name = "elbo"
    particles: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.particles != 1:
            raise ModelError("The ELBO has one particle. For more, use local-iw or local-ais.")


class LocalIW(Method):
    """One draw of theta, and the mean of K importance weights within each group."""

    name = "local-iw"


class LocalAIS(Method):
    """One draw of theta, and Hamiltonian annealing within each group."""

    name, annealed = "local-ais", True


class GlobalIW(Method):
    """The mean of K importance weights, each for a draw of theta and of every z."""

    name, local = "global-iw", False


class GlobalAIS(Method):
    """Hamiltonian annealing of theta and every z together."""

    name, annealed, local = "global-ais", True, False


@dataclasses.dataclass(frozen=True)
class MCMCEM:
    """Stochastic EM for a point estimate of theta, with a persistent HMC chain for each group.

    Attributes:
        leapfrog_steps: L, the length of the one HMC update that a chain gets at each visit.
        step_size: A fixed step, with unit mass. By default, steps and a dense mass adapt.
    """

    name: ClassVar[str] = "mcmc-em"
    local: ClassVar[bool] = True

    leapfrog_steps: int = 10
    _: dataclasses.KW_ONLY
    step_size: float | None = None

    def __post_init__(self) -> None:
        require_whole_number("leapfrog_steps", self.leapfrog_steps, least=1, most=4096)
        if self.step_size is not None:
            require_positive("step_size", self.step_size)


AnyMethod = Method | MCMCEM


def named(name: str) -> type[AnyMethod]:
    """Return the method that the command line calls `name`."""
    methods = {kind.name: kind for kind in (ELBO, LocalIW, LocalAIS, GlobalIW, GlobalAIS, MCMCEM)}
    require_choice("method", name, methods)
    return methods[name]


def with_options(method: AnyMethod, options: dict[str, Any]) -> AnyMethod:
    """Set options from the command line, and refuse those of another method."""
    for name in options.keys() - {field.name for field in dataclasses.fields(method)}:
        raise ModelError(f"This method has no option --{name.replace('_', '-')}.")
    return dataclasses.replace(method, **options)


def checked(method: object, batch_size: int | None, *, ml: bool) -> AnyMethod | None:
    """Refuse a method that is none, or that does not go with the other options."""
    if batch_size is not None:
        require_whole_number("batch_size", batch_size, least=1)
    method = named(method)() if isinstance(method, str) else method
    if method is None:
        return None
    if not isinstance(method, AnyMethod) or type(method) is Method:
        raise ModelError(f"method must be None or a method such as LocalIW(16), not {method!r}.")
    if batch_size is not None and not method.local:
        raise ModelError(
            f"{method.name} cannot take minibatches. Its weights are products over all groups, "
            "so a sample of the groups gives no unbiased estimate of the bound. Leave out the "
            f"batch size, or use {method.name.replace('global', 'local')}."
        )
    if ml and not method.local:
        raise ModelError(
            f"{method.name} draws theta together with every z, so it needs priors. For maximum "
            f"likelihood, use {method.name.replace('global', 'local')}."
        )
    return method
