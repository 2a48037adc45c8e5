import pytest
from hydra.errors import ConfigCompositionException
from omegaconf import OmegaConf

from tests.harness.configs import compose_afresh, compose_quickly


@pytest.mark.parametrize(
    "overrides",
    [
        "train.lr=0.5 mode=sft seed=1 seed=2",
        "model.path=a experiment=imdb_sentiment model=tiny",
        "data=[hh,shp] ~data.sources.shp +data.sources.mine.path='a=b' ++data.sources.hh.split=test",
    ],
)
def test_the_quick_composition_is_hydras_and_leaves_nothing_behind(overrides):
    for items in (overrides.split(), [item for item in overrides.split() if item.startswith(("mode=", "data="))]):
        assert OmegaConf.to_container(compose_quickly(items)) == OmegaConf.to_container(compose_afresh(items))


@pytest.mark.parametrize("override", ["train.lrr=1", "train.eps=fast", "+seed=1"])
def test_it_refuses_what_hydra_refuses(override):
    with pytest.raises(ConfigCompositionException) as expected:
        compose_afresh([override])
    with pytest.raises(ConfigCompositionException) as raised:
        compose_quickly([override])
    assert str(raised.value) == str(expected.value)
