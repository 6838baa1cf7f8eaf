"""The variational bounds on the evidence, and their training."""
