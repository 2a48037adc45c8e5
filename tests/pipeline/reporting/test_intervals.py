def test_steps_between_logged_lines_are_counted_across_rounds(run):
    rounds = ("mode=iterative", "mode.rounds=2", "mode.prompts=2", "mode.samples=2", "mode.processor=csft")
    short = ("reward=brevity", "sampling.max_new_tokens=3", "train.batch_size=2", "train.max_steps=3")
    lines = run(*rounds, *short, "train.log_every=2").lines()
    # Every second step of the run, and the last of each round.
    assert [line["step"] for line in lines if "train/loss" in line] == [2, 3, 4, 6]
