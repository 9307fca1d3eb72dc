"""Many runs of one function: `orc.map`, and what the Hydra launcher is built on."""
