"""From design matrices and priors to the model that inference takes."""
