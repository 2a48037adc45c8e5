# Short completions score higher. The demo data use it when no reward is named.
terms:
  brevity:
    function: trainers.rewards:brevity  # 10 / (9 + words), and 0 for an empty completion
