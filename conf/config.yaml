# Every key, with its type, default and meaning, is in schema.py and in docs/config.md.
defaults:
  - schema  # the typed defaults
  - _self_
  - mode: dpo  # the training objective
  - data: demo  # one preset or a list: 'data=[hh,shp]'; your own file: data.path=FILE
  - model: smollm2  # any other model: model.path=HUB_ID_OR_FOLDER
  - reward: null  # for grpo, iterative and task=eval: one preset or a list
  - experiment: null  # a recipe over all of the above
  - override hydra/job_logging: none  # every rank runs Hydra, so it must write no log
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null  # the run folder holds the resolved config
  run:
    dir: .  # the run folder is chosen once, on rank 0
  sweep:
    dir: ${sweep_root:${run_dir}}  # run_dir, or a new folder that all ranks agree on
    subdir: .  # a job's folder is named from its overrides
  callbacks:
    table:
      _target_: pipeline.sweeps.SweepTable  # ends a sweep with a table of its jobs
  help:
    # What --help prints
    template: |
      preftune trains a language model on preferences.

        preftune                                    the demo: DPO on bundled data
        preftune data.path=pairs.csv                your own data
        preftune mode=dpo data=hh model=qwen
        preftune mode=kto data.path=votes.csv model.path=outputs/sft/model
        preftune 'stages=[sft,dpo]' data=hh +stage.dpo.train.lr=1e-6
        preftune recipe.yaml train.epochs=2         your own file of settings, with overrides
        preftune continue_from=outputs/dpo          train a finished run longer
        preftune experiment=imdb_online             online RL
        preftune -m mode.beta=0.05,0.1,0.5          a sweep
        preftune task=inspect data.path=votes.csv mode=kto
        preftune task=plan data=hh model=llama plan.gpu_gb=24
        preftune task=chat model.path=outputs/dpo
        preftune task=eval model.path=outputs/dpo data.path=test.jsonl
        preftune mode=distill teacher.path=HuggingFaceTB/SmolLM2-360M-Instruct data.path=prompts.jsonl
        preftune task=generate model.path=outputs/dpo data.path=prompts.jsonl
        preftune task=score reward=brevity data.path=answers.jsonl
        preftune task=compare 'runs=[outputs/a,outputs/b]'
        preftune task=report run_dir=outputs/dpo    report.html, for a run, its stages or a sweep
        preftune task=export run_dir=outputs/dpo hub.id=you/my-model
        accelerate launch --multi_gpu "$$(which preftune)" mode=dpo data=hh parallel=fsdp

      In a checkout, python train.py is the same command.

      Presets, as group=name:
      $APP_CONFIG_GROUPS
      Set any key as key=value. --cfg job prints them all. The manual is in docs/ of the repository:
      docs/config.md explains each key, and docs/runs.md stages, the experiments and recipe files.
