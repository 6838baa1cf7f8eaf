"""The description of a deep model, and the methods that can fit one."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

from platewise.errors import ModelError, nearest, require_choice, require_whole_number
from platewise.inference.methods import ELBO, MCMCEM, AnyMethod, LocalAIS, LocalIW

LikelihoodName = Literal["bernoulli", "gaussian", "poisson", "negative_binomial"]
Noise = Literal["shared", "columns"]

METHODS: dict[str, AnyMethod] = {
    "mcmc-em": MCMCEM(),
    "vae": ELBO(),
    "iwae": LocalIW(16),
    "ais": LocalAIS(8),
}


@dataclasses.dataclass(frozen=True)
class DeepLatent:
    """A latent vector z ~ N(0, I) for each example, and a decoder from z to the example's cells.

    The decoder is an MLP with the `hidden` widths, and an encoder has them in reverse. An Equinox
    module can take the place of either. A `decoder` takes one z, and then any covariates, and
    returns an example's logits, means or log means. An `encoder` takes one example, and returns
    the mean and the log sd of z. docs/api.md lists the other arguments.
    """

    latent: int
    hidden: Sequence[int] = (256, 256)
    likelihood: LikelihoodName = "gaussian"
    _: dataclasses.KW_ONLY
    binarise: bool = False
    noise: Noise | None = None
    decoder: Any = None
    encoder: Any = None

    def __post_init__(self) -> None:
        require_whole_number("latent", self.latent, least=1, most=4096)
        hidden = self.hidden if isinstance(self.hidden, Iterable) else [self.hidden]
        for width in hidden:
            require_whole_number("Each width in hidden", width, least=1, most=2**16)
        object.__setattr__(self, "latent", int(self.latent))
        object.__setattr__(self, "hidden", tuple(map(int, hidden)))  # type: ignore[arg-type]
        require_choice("likelihood", self.likelihood, get_args(LikelihoodName))
        if not isinstance(self.binarise, bool):
            raise ModelError(f"binarise must be True or False, not {self.binarise!r}.")
        if self.binarise and self.likelihood != "bernoulli":
            raise ModelError("binarise is only for the bernoulli likelihood.")
        if self.noise is not None:
            require_choice("noise", self.noise, get_args(Noise))
            if self.likelihood != "gaussian":
                raise ModelError("noise is only for the gaussian likelihood.")
        for name in ("decoder", "encoder"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ModelError(f"{name} must be an Equinox module, which can be called.")

    def settings(self) -> dict[str, Any]:
        """Return what describes the model, apart from any modules."""
        plain = {name: getattr(self, name) for name in ("likelihood", "binarise", "noise")}
        return {"latent": self.latent, "hidden": list(self.hidden), **plain}


def method_of(method: object) -> tuple[str, AnyMethod]:
    """Return a method and its name, or refuse one that cannot fit a deep model."""
    method = "mcmc-em" if method is None else method
    if isinstance(method, str) and method in METHODS:
        return method, METHODS[method]
    for name, usual in METHODS.items():
        if type(method) is type(usual):
            assert isinstance(method, AnyMethod)
            if not isinstance(method, MCMCEM) and (
                method.steps is not None
                or method.proposal not in ("diagonal", "amortised")
                or method.covariance != "full"
            ):
                raise ModelError(
                    "A deep model's proposal is its encoder, and its budget is in epochs or "
                    "minutes. Leave out the method's proposal, covariance and steps."
                )
            return name, method
    raise ModelError(f"A deep model has no method {method!r}. {nearest(str(method), METHODS)}")
