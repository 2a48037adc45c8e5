# Pythia, a family of base models.
path: EleutherAI/pythia-70m  # the hub id; the others go up to pythia-12b
