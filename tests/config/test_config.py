import pytest
from hypothesis import given
from hypothesis import strategies as st

from qa_dist.config.schema import KEYS
from qa_dist.config.settings import build_config, dump_config, parse_overrides, read_preset
from qa_dist.config.site import load_site
from qa_dist.errors import InputError
from tests.helpers import get_cli_error


def build_config_from_overrides(*overrides):
    return build_config(parse_overrides(overrides))


def test_values_are_converted_by_declared_type_not_by_yaml_inference(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "train: {lr: 1e-3}\nmodel.characters: no\n"
        "cluster: {account: no, partition: 12e45678, qos: 007}"
    )
    config = build_config(read_preset(str(tmp_path / "c.yaml")))
    assert config.train.lr == 0.001
    assert config.model.characters is False
    assert (config.cluster.account, config.cluster.partition) == ("no", "12e45678")
    assert config.cluster.qos == "007"


@pytest.mark.parametrize(
    ("override", "expected_fragments"),
    [
        ("model.hiden_size=3", ["'model.hiden_size'", "'model.hidden_size'"]),
        ("epochs=3", ["'epochs'", "'train.epochs'"]),
        ("train.epochs=many", ["train.epochs", "'many'"]),
        ("train.epochs=", ["train.epochs"]),
        ("train.lr=nan", ["train.lr", "'nan'"]),
        ("model.dropout=1", ["model.dropout", "less than 1"]),
        ("model.cell=rnn", ["'rnn'", "'lstm'"]),
        ("model.attention=bidaff", ["'bidaff'", "'bidaf'"]),
        ("model.attention=nowhere:Mine", ["'nowhere'"]),
        ("train.zero_stage=4", ["train.zero_stage", "'4'"]),
        ("cluster.account=a\nb", ["cluster.account"]),
        ("data.train=absent.json", ["'absent.json'"]),
        ("data.dev=squad-1.1-deev", ["'squad-1.1-dev'"]),
        ("train.epochs", ["key=value"]),
    ],
)
@pytest.mark.parametrize("command", [("train", "--config"), ("sweep", "--grid")])
def test_invalid_override_fails_before_output_is_created(
    capsys, tmp_path, command, override, expected_fragments
):
    line = get_cli_error(capsys, *command, "demo", "--out", tmp_path / "out", override)
    assert all(fragment in line for fragment in expected_fragments), line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train:\n  lr: 1\n  lr: 2", "'lr' repeats"),
        ("train:\n\tlr: 1", "line 2"),
        ("- a", "key: value"),
        ("base: c.yaml", "leads back"),
    ],
)
def test_invalid_file_error_has_path_and_cause(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=f"c.yaml.*{cause}"):
        read_preset(str(tmp_path / "c.yaml"))


@given(st.sampled_from(KEYS), st.text(max_size=12) | st.from_regex(r"[\[{]?[\w.,: -]{0,6}[\]}]?"))
def test_any_override_is_rejected_or_round_trips_through_yaml(tmp_path_factory, key, text):
    try:
        config = build_config_from_overrides(f"{key}={text}")
    except InputError as error:
        assert key in str(error)
        return
    file = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    file.write_text(dump_config(config), encoding="utf-8")
    assert build_config(read_preset(str(file))) == config


@pytest.mark.parametrize("name", ["example", "sandbox"])
def test_shipped_site_profiles_are_valid(name):
    assert build_config(load_site(name).cluster).cluster.partition


def test_missing_deepspeed_error_names_the_extra(capsys, monkeypatch):
    monkeypatch.setattr("qa_dist.config.checks.find_spec", lambda name: None)
    assert ".[deepspeed]" in get_cli_error(capsys, "train", "train.backend=deepspeed")
