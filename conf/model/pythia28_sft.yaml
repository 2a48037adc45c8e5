# Pythia 2.8B after experiment=dpo_paper_sft.
path: outputs/pythia-sft/model  # of a run with run_dir=outputs/pythia-sft
