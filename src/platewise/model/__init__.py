"""The contract that a model meets, and the layout of its ragged data."""
