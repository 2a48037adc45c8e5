"""What only a GPU can show. `make gpu` runs these tests, so they need no download, and no package beyond its wheels.

With PREFTUNE_REHEARSAL set, as under `make gpu-rehearsal`, their bodies run on the CPU, with stand-ins for its kernels.
"""
