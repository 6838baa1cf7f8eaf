"""The local step: a proposal for each group, and the estimate that tightens it."""
