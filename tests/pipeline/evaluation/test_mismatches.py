from types import SimpleNamespace

from conf.schema import Config, Data, Mode, Source
from data.corpus.corpus import load_corpora
from data.corpus.prepare import ExampleSpec
from pipeline.evaluation.examples import LossEvaluator
from tests.support import write_rows
from trainers.losses.objectives import make_objective
from trainers.models.tiny import tiny_tokenizer


def test_kto_seldom_takes_a_prompts_other_completion_for_a_mismatch_though_it_is_the_next_row(tmp_path):
    rows = [{"prompt": f"{at:02}?", "chosen": f"{at:02} yes", "rejected": f"{at:02} no"} for at in range(40)]
    config = Data({"mine": Source(str(write_rows(tmp_path / "rows.jsonl", rows)))}, eval_fraction=0)
    corpus, _ = load_corpora(config, tiny_tokenizer(), ExampleSpec("labels"), 0, tmp_path / "cache")
    mismatched = LossEvaluator(SimpleNamespace(config=Config()), make_objective(Mode("kto")), corpus).step.mismatched
    own = [example.prompt[1:3] == example.responses[0].ids[:2] for example in mismatched]
    assert len(own) == 80
    assert sum(own) <= 5  # 1 is expected by chance, and the file's order would give 40
