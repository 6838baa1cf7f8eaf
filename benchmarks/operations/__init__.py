"""Every public operation, small and large, beside the fastest peer."""

TAKES = "22 minutes"
NEEDS = "the benchmarks group, and R and Bambi for their peers"
