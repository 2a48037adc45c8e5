"""What a run has tracked, read back by each library's own reader."""

from collections import defaultdict

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from pipeline.runs.stored import read_lines
from pipeline.runs.summary import Summary
from pipeline.runs.tracking import Trackers
from tests.support import configure

TEXT = "<img src=x onerror=alert(1)> **bold** | ![a](http://127.0.0.1/a)\n```\n# 一 &amp;"
ODD_NAMES = ["eval/a b (new)/loss", "eval/a b [new]/loss", "eval/../x", "eval//loss", "eval/é:%\n", "eval/" + "x" * 300]


def start(folder, *overrides, summary=None, resume_step=None, sweep=None):
    folder.mkdir(parents=True, exist_ok=True)
    trackers = Trackers(sweep)
    trackers.start(configure(f"cache_dir='{folder}'", *overrides), folder, summary or Summary(), resume_step)
    return trackers


def curves_of_file(folder):
    curves = defaultdict(list)
    for line in read_lines(folder / "metrics.jsonl"):
        for name in line.keys() - {"step"}:
            curves[name].append((line["step"], line[name]))
    return dict(curves)


def events(folder, plugin):
    reader = EventAccumulator(str(folder / "tensorboard"), tensor_size_guidance={"scalars": 0, "text": 0})
    reader.Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in reader.Tensors(tag)]
        for tag in reader.PluginTagToContent(plugin)
    }


def client(mlflow):
    from pipeline.trackers.mlflow import tracking_uri

    return mlflow.MlflowClient(tracking_uri())


def curves_of_mlflow(mlflow, run_id):
    reader = client(mlflow)
    histories = {name: reader.get_metric_history(run_id, name) for name in reader.get_run(run_id).data.metrics}
    return {
        name: [(point.step, point.value) for point in sorted(points, key=lambda point: (point.step, point.timestamp))]
        for name, points in histories.items()
    }
