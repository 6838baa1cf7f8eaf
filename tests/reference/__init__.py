"""Independent answers, the problems that they answer, and the scoring of fits against them.

The benchmarks import this package too, as `tests.reference`, so its own imports are relative.
"""
