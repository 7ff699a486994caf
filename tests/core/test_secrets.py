"""No secret is stored in any spelling, and no setting is taken for one."""

import json
from urllib.parse import quote, quote_plus

import pytest

from bench_backends.core.config.settings import parse_config
from bench_backends.core.environments.request import package_name
from bench_backends.core.errors import summarise
from bench_backends.core.planning import checking
from bench_backends.core.planning.planner import Planner
from bench_backends.core.protocol import ProbeReport
from bench_backends.core.registry import Registry
from bench_backends.core.secrets import Secrets, has_secret_name, without_credentials

AWKWARD = "s3\\cr'ét \"9/&x"


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())

    def make(**tables):
        run = {"workload": "flux-tiny", "backends": "inductor-max-autotune", "targets": "default"}
        return Planner(parse_config({"run": run}, tables), Registry(), lambda _: None).plan(None)

    return make


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("a @ https://h/a.whl?token=abc", "a @ https://h/a.whl?token=***"),
        ("https://h/a?sv=2024&sig=a%2Fb&sp=r", "https://h/a?sv=2024&sig=***&sp=r"),
        ("https://h/a?X-Amz-Signature=abcdef.", "https://h/a?X-Amz-Signature=***."),
        ("https://h/a?t=abcdef123456", "https://h/a?t=***"),
        ("https://h/a?abcdef123456", "https://h/a?***"),
        ("https://h/#access_token=abc", "https://h/#access_token=***"),
        ("retries with url: /a?apiKey=abc (Caused", "retries with url: /a?apiKey=*** (Caused"),
        ("https://me:p@s#s@h/a@main", "https://***@h/a@main"),
        ("{'Authorization': 'Basic bWU6cHc='}", "{'Authorization': 'Basic ***'}"),
        (f"ghp_{'a1' * 18}", "***"),
    ],
)
def test_credential_is_known_by_its_form(text, stored):
    assert without_credentials(text) == without_credentials(stored) == stored


@pytest.mark.parametrize(
    "text",
    [
        "https://h/cat.png?width=512&download=true",
        f"https://h/a.whl?rev={'a1' * 20}#sha256={'b2' * 32}",
        "git+ssh://git@h/a.git#subdirectory=python3/pkg12",
        "https://h/page#section-12-of-the-manual",
        "Which key? key=C major",
    ],
)
def test_other_text_stays(text):
    assert without_credentials(text) == text


def test_token_is_not_part_of_an_environments_name():
    assert package_name("https://h/bar-1-py3-none-any.whl?token=a/bcdef") == "bar"


def test_names_of_variables():
    secret = ["GH_PAT", "DB_PASS", "MYSQL_PWD", "SENTRY_DSN", "GPG_PASSPHRASE", "AUTHORIZATION"]
    plain = ["PATH", "PWD", "AUTH_MODE", "GIT_ASKPASS", "TORCHINDUCTOR_CUSTOM_PASS", "XAUTHORITY"]
    assert list(filter(has_secret_name, secret + plain)) == secret


@pytest.mark.parametrize(
    "spell", [str, repr, ascii, json.dumps, quote, quote_plus, lambda s: repr(s.encode())]
)
def test_secret_in_an_exception_however_it_is_escaped(monkeypatch, spell):
    monkeypatch.setenv("DB_PASS", AWKWARD)
    for error in (RuntimeError, KeyError):  # the second escapes its message once more
        summary = summarise(error(spell(AWKWARD)))
        assert ("***" in summary, "s3" in summary) == (True, False)


@pytest.mark.parametrize("word", ["default", "float32", "inductor", "flux-tiny", "max-autotune"])
@pytest.mark.parametrize("name", ["AUTH_MODE", "DB_PASSWORD"])
def test_setting_stays_when_a_variable_has_the_same_value(plan, monkeypatch, name, word):
    before = plan()
    config, ids = before.resolved_config(), [cell.id for cell in before.cells]
    monkeypatch.setenv(name, word)
    after = plan()
    assert (after.resolved_config(), [cell.id for cell in after.cells]) == (config, ids)


def test_password_that_is_a_word_is_still_hidden_in_messages():
    outcome = {"reason": "no login for transformer", "eager_targets": ["transformer"]}
    outcome["environment"] = {"device": "H100 80GB"}
    hidden = Secrets({"LOGIN": "transformer", "CARD": "H100 80GB"}).hidden_in_data(outcome)
    assert hidden == outcome | {"reason": "no login for ***"}


def test_credentials_among_options_are_hidden_wherever_they_show():
    kept = {"pad_token": "padding", "token": "<cat-toy>", "weight_key": "state_dict"}
    options = {"api_key": "swordfish", "image": "https://h/a?token=opensesame", **kept}
    secrets = Secrets(options=options)
    hidden = {"api_key": "***", "image": "https://h/a?token=***"}
    assert secrets.hidden_in_data(options) == hidden | kept
    assert secrets.hidden_in("swordfish opensesame padding") == "*** *** padding"
