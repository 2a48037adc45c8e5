# Model-written conversations in which an assistant calls a calculator on bare arithmetic.
sources:
  calculator_traces:
    path: bundled:calculator_traces  # ships inside the package
