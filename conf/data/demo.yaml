# 120 model-written pairs that prefer an answer opening with "Great question!" to the bare answer.
sources:
  demo:
    path: bundled:demo  # ships inside the package
