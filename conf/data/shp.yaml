# Stanford Human Preferences: Reddit comments, ranked by their readers' votes.
sources:
  shp:
    path: stanfordnlp/SHP  # the hub id
    subset: null  # a subreddit, such as askculinary; null for all
    layout: shp  # rows of one post form one example
    eval_split: validation  # the held-out rows
    keep: start  # a post asks its question first
