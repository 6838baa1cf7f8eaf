"""An epoch of mcmc-em against the same algorithm in BlackJAX and Optax."""

TAKES = "2 minutes"
NEEDS = "an MNIST folder"
