"""The posterior of theta, in tiers from a Gaussian to MCMC."""
