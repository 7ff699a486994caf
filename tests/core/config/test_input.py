"""bench.toml as people write it gives the clean result, or names the line and the cause."""

import pytest

from bench_backends import ConfigError, compare
from bench_backends.core.config.settings import parse_config
from bench_backends.core.config.sources import read_file
from bench_backends.core.planning import checking
from bench_backends.core.protocol import ProbeReport
from support import PLANTED, says

CLEAN = """\
[run]
workload = "flux-tiny"
backends = ["inductor", "aoti"]
dtype = "bfloat16"
device = "cpu"

[workload]
height = 1024
guidance = 2.5

[backends.inductor]
options = { fullgraph = true }
"""


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())

    def plan(text, encoding="utf-8", **settings):
        (tmp_path / "bench.toml").write_bytes(text.encode(encoding))
        return compare(config=tmp_path / "bench.toml", dry_run=True, **settings)

    return plan


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("[run]", "[Run]"),
        ("height", "HEIGHT"),
        ("fullgraph = true", 'FullGraph = "True"'),
        ("1024", '"1024"'),
        ("2.5", '" 2.5"'),
        ("bfloat16", "bf16"),
        ("bfloat16", "torch.BFloat16"),
        ('"cpu"', '"CPU"'),
        ("flux-tiny", "FLUX-tiny"),
        ('["inductor", "aoti"]', '"Inductor,  AOTI,"'),
        ("backends.inductor", "backends.Inductor"),
        ("options =", 'use = "INDUCTOR"\noptions ='),
        ("\n", "\r"),
    ],
)
def test_other_spelling_gives_the_clean_plan(planned, clean, typed):
    assert planned(CLEAN.replace(clean, typed)) == planned(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_byte_order_mark(planned, encoding):
    assert planned(CLEAN, encoding) == planned(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed", "line", "cause"),
    [
        ("[run]", "[rnu]", 1, "Did you mean 'run'"),
        ("flux-tiny", "flux-tini", 2, "Did you mean 'flux-tiny'"),
        ('"aoti"]', '\n"aotti",\n]', 3, "Did you mean 'aoti'"),
        ("bfloat16", "bfloat", 4, "Did you mean 'bfloat16'"),
        ("height", "# the hieght\nHieght", 9, "Did you mean 'height'"),
        ("1024", "1000", 8, "multiple of 16"),
        ("1024", '"1,024"', 8, "expected a valid integer"),
        ("2.5", '"2,5"', 9, "expected a valid number"),
        ("true", '"yes"', 12, "expected a valid boolean"),
        ("options = { fullgraph = true }", "env.A = 1\nenv.B = true", 13, "env.B: .* in quotes"),
        ("backends.inductor", "backends.Inductr", 11, "Did you mean 'inductor'"),
        ("inductor]\noptions = { fullgraph", "Inductor]\noptions = { full", 12, "'full'"),
        ("[backends.inductor]", "[backends.AOTI]\nuse = 'eager'", 12, "under the name of aoti"),
    ],
)
def test_mistake_names_its_line(planned, clean, typed, line, cause):
    with pytest.raises(ConfigError, match=rf"bench.toml, line {line}: .*{cause}"):
        planned(CLEAN.replace(clean, typed))


@pytest.mark.parametrize(
    ("clean", "typed", "line", "cause"),
    [
        ("true", "True", 12, "in lower case"),
        ('"cpu"', "“cpu”", 5, "straight quotes"),
        ('"cpu"', '"cpu”', 5, "straight quotes"),
        ('"cpu"', "cpu", 5, "text needs quotes"),
        ("height =", "height\N{NO-BREAK SPACE}=", 8, "special space"),
        ("flux-tiny", r"C:\models\flux", 2, "single quotes"),
    ],
)
def test_what_is_not_toml_names_its_cause(planned, clean, typed, line, cause):
    with pytest.raises(ConfigError, match=rf"at line {line}, .*{cause}"):
        planned(CLEAN.replace(clean, typed))


@pytest.mark.parametrize(
    "typed",
    ["a = .5", "a == 5", "a = # later", "a = [1,\n[run]", "a true", 'a = 1\na = "c\\n"'],
)
def test_no_advice_where_the_cause_is_another(planned, typed):
    with pytest.raises(ConfigError, match=r"not valid TOML: .*column \d+\)$"):
        planned(f"{typed}\n")


def test_made_backend_in_another_letter_case(planned):
    clean = CLEAN.replace('"inductor"', '"dynamo:eager"').replace(".inductor", '."dynamo:eager"')
    assert planned(clean.replace("dynamo", "Dynamo")) == planned(clean)


def test_flag_overrides_a_table_in_another_letter_case():
    file, flag = ({"backends": {name: {"repeats": n}}} for name, n in (("Aoti", 2), ("aoti", 3)))
    assert [variant.repeats for variant in parse_config(file, flag).backends.values()] == [3]


def test_one_backends_table_in_two_spellings(planned):
    with pytest.raises(ConfigError, match="inductor is given twice"):
        planned(CLEAN + "[backends.Inductor]")


def test_the_file_is_not_blamed_for_a_flag(planned):
    with pytest.raises(ConfigError, match=r"^workload.height: height must"):
        planned(CLEAN, workload_options={"height": 1000})


def test_file_beyond_the_limit(planned):
    with pytest.raises(ConfigError, match="limit of 1 MiB"):
        planned("#" * 2**20 + "\n")


def test_every_path_is_relative_to_the_file_and_a_prompt_is_no_path(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    for name in ("m.py", "e.pt", "a b.png"):
        (folder / name).touch()
    (folder / "b.toml").write_text(
        'run.workload = "m.py:build"\nsweep.lora = ["./x", "owner/name"]\n'
        'workload = { embeddings = "e.pt", prompt = "e.pt", call.image = "a b.png" }'
    )
    assert read_file(folder / "b.toml") == {
        "run": {"workload": f"{folder}/m.py:build"},
        "sweep": {"lora": [f"{folder}/x", "owner/name"]},
        "workload": {
            "embeddings": f"{folder}/e.pt",
            "prompt": "e.pt",
            "call": {"image": f"{folder}/a b.png"},
        },
    }


def test_path_that_is_only_in_the_current_folder_is_mentioned(planned, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/m.py").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    said = []
    planned(CLEAN.replace("flux-tiny", "m.py:build"), on_progress=said.append)
    [notice] = said
    assert says(notice.message, "m.py", f"{tmp_path}/bench.toml", "current folder")


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ('height = [128]\nresolution = ["64x32"]', "resolution is swept too"),
        ('resolution = ["64x64", "65x65"]', "multiple of 16"),
        ("repeats = [1, 2]", "only the workload's options can be swept"),
    ],
)
def test_mistake_in_a_sweep_names_its_line(planned, sweep, cause):
    with pytest.raises(ConfigError, match=rf"bench.toml, line 14: .*{cause}"):
        planned(f"{CLEAN}[sweep]\n{sweep}")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('[backends.inductor.sweep]\nconfig.triton.cudagraphs = ["yes"]', "must be bool"),
        ("[sweep]\narguments.truoble = [1]", "unexpected keyword argument 'truoble'"),
    ],
)
@pytest.mark.slow
def test_what_a_plugins_own_check_refuses_names_its_line(tmp_path, table, cause):
    (tmp_path / "bench.toml").write_text(table)
    workload = f"{PLANTED}/troubled.py:build"
    with pytest.raises(ConfigError, match=rf"bench.toml, line 2: .*{cause}"):
        compare("inductor", workload, config=tmp_path / "bench.toml", device="cpu", dry_run=True)


@pytest.mark.slow
def test_line_is_that_of_the_refused_setting_among_several(tmp_path):
    (tmp_path / "bench.toml").write_text(
        "[backends.inductor.options]\nconfig.epilogue_fusion = true\n"
        "config.max_autotun = true\nfullgraph = true"
    )
    with pytest.raises(ConfigError, match=r"bench.toml, line 3: .*'max_autotun'") as refusal:
        compare("inductor", "flux-tiny", config=tmp_path / "bench.toml", device="cpu", dry_run=True)
    assert refusal.value.key == ("backends", "inductor", "options", "config", "max_autotun")
