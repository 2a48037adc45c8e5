# A sequence-classification model: reward=model reward.path=HUB_ID_OR_FOLDER.
terms:
  model:
    path: ${reward.path}  # its hub id or folder
    revision: ${reward.revision}  # its commit or tag on the hub
    label: ${reward.label}  # for a model with several labels, the one to reward
