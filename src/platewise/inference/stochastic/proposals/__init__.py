"""The Gaussian proposals q(z | theta) of the bounds.

The proposal called NAME in `inference.methods.ProposalName` is the module NAME here. Its function
`initial(rng, data, start, num_globals)` returns a `gaussian.Proposal` before any training, given
the `Groups`, the vector at which a z starts and the size of theta. `laplace` is the shortest.
"""
