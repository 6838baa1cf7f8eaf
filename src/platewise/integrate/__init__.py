"""log p(y given theta): the groups' latent variables, integrated out."""
