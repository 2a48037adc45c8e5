# Your own data, which data.path=FILE selects. `data.columns` maps its column names.
sources:
  local:
    path: ${data.path}  # a file, a folder, a glob or a hub id
    eval_path: ${data.eval_path}  # held-out rows, if you have them
