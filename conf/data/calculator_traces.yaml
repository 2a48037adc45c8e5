# Model-written conversations in which an assistant calls a calculator on arithmetic and short word problems.
sources:
  calculator_traces:
    path: bundled:calculator_traces  # ships inside the package
