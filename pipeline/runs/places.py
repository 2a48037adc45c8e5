from pipeline.runs.inputs import place_of

__all__ = ["place_of"]
