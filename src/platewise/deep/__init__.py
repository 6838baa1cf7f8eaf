"""Deep latent Gaussian models: z ~ N(0, I), and x from a network's output at z."""
