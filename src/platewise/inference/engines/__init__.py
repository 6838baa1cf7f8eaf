"""The ways of integrating the latents out, each with the joint chains that it falls back on."""
