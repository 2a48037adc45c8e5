# Drawn pictures of coloured shapes, each with a question that counts some of them. examples/draw_shapes.py makes them.
sources:
  shapes:
    path: bundled:shapes  # ships inside the package
