"""The bounds that a user can ask for, and their options."""

import dataclasses
from typing import ClassVar, Literal, get_args

from platewise.errors import ModelError, nearest, require_whole_number

ProposalName = Literal["diagonal", "full", "affine", "amortised", "laplace"]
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
            if (value := getattr(self, option)) not in get_args(kind):
                hint = nearest(str(value), get_args(kind))
                raise ModelError(f"There is no {option} called {value!r}. {hint}")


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


def named(name: str) -> type[Method]:
    """Return the method that the command line calls `name`."""
    methods = {kind.name: kind for kind in (ELBO, LocalIW, LocalAIS, GlobalIW, GlobalAIS)}
    if name not in methods:
        raise ModelError(f"There is no method called {name!r}. {nearest(name, methods)}")
    return methods[name]


def checked(method: object, batch_size: int | None, *, ml: bool) -> Method | None:
    """Refuse a method that is none, or that does not go with the other options."""
    if batch_size is not None:
        require_whole_number("batch_size", batch_size, least=1)
    method = named(method)() if isinstance(method, str) else method
    if method is None:
        return None
    if not isinstance(method, Method) or type(method) is Method:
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
