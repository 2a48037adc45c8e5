from pipeline.job import run_task

__all__ = ["run_task"]
