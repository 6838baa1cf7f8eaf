"""The fit of nested and crossed factors, whose groups are not independent given theta."""
