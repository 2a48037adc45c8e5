# Your own function: reward=function reward.function=rewards.py:score.
terms:
  function:
    function: ${reward.function}  # package.module:name or file.py:name
