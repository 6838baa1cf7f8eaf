"""NumPyro models against long NUTS, and their time beside a formula's."""

TAKES = "5 minutes"
NEEDS = ""
