from safetensors.torch import load_file


def test_new_adapters_are_initialised_from_the_seed(run):
    def drawn(seed):
        folder = run("mode=sft", "model.lora.rank=2", "train.lr=0", "train.max_steps=1", f"seed={seed}").folder
        weights = load_file(folder / "adapter" / "adapter_model.safetensors")
        return next(weight for name, weight in sorted(weights.items()) if "lora_A" in name).tolist()

    assert drawn(1) == drawn(1) != drawn(2)
