import pytest

from bench_backends.backends.aoti.backend import Aoti
from bench_backends.backends.options import AotiOptions
from bench_backends.backends.settings import checked_settings, inductor_settings
from bench_backends.core.registry import Registry


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"conv_1x1_as_m": True}, "Did you mean 'conv_1x1_as_mm'"),
        ({"triton": {"cudagraph": True}}, "Did you mean 'triton.cudagraphs'"),
        ({"epilogue_fusion": "False"}, "must be bool"),
        ({"epilogue_fusion": 0}, "must be bool"),
        ({"max_fusion_size": True}, "must be int"),
        ({"max_autotune_gemm_backends": "ATEN,TRITN"}, "Did you mean 'TRITON'"),
        ({"max_autotune_gemm_search_space": "EXHAUSTVE"}, "EXHAUSTIVE"),
    ],
)
def test_setting_that_torch_would_swallow_is_an_error(config, message):
    with pytest.raises(ValueError, match=message):
        inductor_settings("default", config)


def test_misspelt_mode():
    with pytest.raises(ValueError, match="Did you mean 'max-autotune'"):
        inductor_settings("max_autotune", {})


def test_config_goes_over_the_mode():
    settings = inductor_settings("max-autotune", {"triton": {"cudagraphs": False}})
    assert (settings["max_autotune"], settings["triton.cudagraphs"]) == (True, False)


def test_moved_setting_lands_where_torch_reads_it():
    config = {"cuda.compile_opt_level": "-O3"}
    assert inductor_settings("default", config) == {"cutlass.compile_opt_level": "-O3"}


def test_dynamo_settings_are_checked_too():
    with pytest.raises(ValueError, match="Did you mean 'recompile_limit'"):
        checked_settings("dynamo", {"recompile_limt": 3})


def test_freezing_is_refused_where_it_would_do_nothing():
    with pytest.raises(ValueError, match="freezing"):
        Aoti(AotiOptions(config={"freezing": True}))


@pytest.mark.parametrize("name", ["inductor-max-autotune", "inductor-exhaustive"])
def test_preset_is_valid_for_this_torch(name):
    spec = Registry().backends[name]
    options = spec.options(**spec.defaults)
    assert options.config.items() <= inductor_settings(options.mode, options.config).items()
