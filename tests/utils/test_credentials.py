import traceback

import pytest

from tropism.utils.credentials import is_credential, redact, redact_command, redacting_errors

NAMES = """api_key apiKey APIKEY X-Api-Key password db_password PGPASSWORD pwd token hf_token
accessToken client_secret aws_secret_access_key Authorization auth credentials key vendor_key
password2 db.pass webhook_url primary_key auth_code license secret_url pw"""
INNOCENT = """max_tokens key_rate keys monkey obs_key sort_key token_limit tokenizer author passes
password_file api_key_env pad_token bypass compass price keyboard auth_url pin secretion"""


def test_names_are_told_apart():
    assert [x for x in NAMES.split() if not is_credential(x, "hunter2")] == []
    assert [x for x in INNOCENT.split() if is_credential(x, "hunter2")] == []
    assert is_credential("password", 1234)
    assert not any(
        is_credential(*x) for x in [("door_key", 3), ("pw", 50), ("auth", True), ("token", None)]
    )


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://anna:{}@db:5432/plant",
        "redis://:{}@cache",
        "https://{}@git.example/plant",
        "anna:{}@tcp(db:3306)/plant",
        "wss://plant.example/feed?line=2&access_token={}&rate=5",
        "https://blob.example/a?sv=1&sig={}",
        "Server=db;Uid=anna;Pwd={};Encrypt=yes",
        "host=db password={} user=anna",
        "sc://spark:15002/;token={};user_id=anna",
        "Authorization: {}",
        "simulator --password {} --fast",
    ],
)
def test_a_credential_in_a_text_is_masked_and_the_rest_stays(form):
    assert redact(form.format("hunter2")) == form.format("***")


def test_awkward_passwords_are_masked_whole():
    assert redact("mqtt://anna:p@ss/w:rd@broker") == "mqtt://anna:***@broker"
    assert "unter" not in redact("""{"password": "a hunter"} {'token': 'hunter2'} Pwd={a;hunter}""")
    assert redact("Uid=anna;Pwd=two words;Port=1") == "Uid=anna;Pwd=***;Port=1"
    words = ["--env-arg", "api_key=two words", "--env-arg=db.password=a;b", "price=3"]
    shown = "--env-arg 'api_key=***' '--env-arg=db.password=***' price=3"
    assert redact_command(words) == shown


@pytest.mark.parametrize(
    "text",
    ["ray://head:10001", "http://host:80/a@b?max_tokens=5", "anna@example.org", "plants:Tank-v0"],
)
def test_an_innocent_text_is_unchanged(text):
    assert redact(text) == text


def test_an_error_loses_the_credentials_in_its_notes_and_causes():
    given = {"db": {"password": "hunter2"}, "url": "mqtt://anna:swordfish@broker"}

    def connect():
        error = ValueError(f"refused {given['db']['password']}")
        error.add_note(given["url"])
        raise error from OSError(2, "no route", given["url"])

    with pytest.raises(ValueError, match=r"refused \*\*\*") as caught, redacting_errors(given):
        connect()
    text = "".join(traceback.format_exception(caught.value))
    assert "no route" in text
    assert "hunter2" not in text
    assert "swordfish" not in text
