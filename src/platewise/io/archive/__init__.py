"""The file format of saved fits and checkpoints."""
