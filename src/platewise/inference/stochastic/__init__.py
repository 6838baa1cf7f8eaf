"""Training on minibatches: the variational bounds and MCMC-EM."""
