"""The Gaussian proposals q(z | theta) of the bounds.

The proposal called NAME in `inference.methods.ProposalName` is the module NAME here. Its function
`initial(rng, data, start, num_globals)` returns a `gaussian.Proposal` before any training, given
the `Groups`, the vector at which a z starts and the size of theta.

Start from the example of your kind:

- Each group learns arrays of its own: `per_group.PerGroup`, which `diagonal`, `full` and `affine`
  configure. Its `moved` shows how to give a change its units.
- All groups share what is learned: `amortised.Encoder`.
- Nothing is learned, and the Gaussian is computed from theta and the rows: `laplace.AtMode`.
"""
