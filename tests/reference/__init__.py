"""Independent answers, the problems that they answer, and the scoring of fits against them."""
