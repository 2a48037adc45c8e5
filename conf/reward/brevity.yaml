# Short replies score higher. The demo data use it when no reward is named.
terms:
  brevity:
    function: trainers.rewards:brevity  # from 1 for one word to 0 for 50 or more
