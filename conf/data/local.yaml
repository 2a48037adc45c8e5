# Your own data: data=local data.path=FILE. These three keys are short forms of the source's.
sources:
  local:
    path: ${data.path}  # a file, a folder, a glob or a hub id
    eval_path: ${data.eval_path}  # held-out rows, if you have them
    columns: ${data.columns}  # your names for the standard columns
