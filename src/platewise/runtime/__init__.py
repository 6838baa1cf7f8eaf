"""Where and how work runs: compilation, threads, devices, processes, disk and checkpoints."""
