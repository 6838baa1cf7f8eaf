"""The latent directions that MCMC and a VAE use, as in Hoffman's experiment."""

TAKES = "15 minutes"
NEEDS = "an MNIST folder"
