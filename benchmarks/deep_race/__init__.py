"""The default deep fit against a VAE and an IWAE, given the same time."""

TAKES = "2 minutes to an hour, by case"
NEEDS = "a folder of images or the benchmarks group, by case"
