from pathlib import Path

import pytest

from monai_conformal.errors import InputError
from monai_conformal.node.config import read_config


def read(tmp_path, text):
    (tmp_path / "node.yaml").write_text(text)
    return read_config(tmp_path / "node.yaml")


def test_without_a_file_the_chest_model_listens_on_loopback():
    config = read_config(None)
    assert (config.listen.ae_title, config.listen.host, config.listen.port) == ("CONFORMAL", "127.0.0.1", 11112)
    assert [model.bundle for model in config.models] == ["chest_xray"]


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "mine").mkdir()
    config = read(tmp_path, "models: [{bundle: chest_xray, calibration: site.json}, {bundle: mine}, {bundle: /a/b}]")
    assert config.storage == tmp_path / "node-data"
    assert config.models[0].calibration == tmp_path / "site.json"
    assert [Path(model.bundle) for model in config.models] == [Path("chest_xray"), tmp_path / "mine", Path("/a/b")]


def test_destinations_with_one_title_are_told_apart_by_address(tmp_path):
    entries = ", ".join(f"{{ae_title: {title}, host: '::1', port: {port}}}" for port, title in enumerate("AAB", 1))
    assert list(read(tmp_path, f"destinations: [{entries}]").named_destinations()) == ["A at ::1:1", "A at ::1:2", "B"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("quiet_second: 5", "quiet_seconds"),
        ("quiet_seconds: -1", "quiet_seconds"),
        ("quiet_seconds: nan", "quiet_seconds"),
        ("listen: {port: 70000}", "port"),
        ("listen: {ae_title: SEVENTEEN_LETTERS}", "1 to 16"),
        ("listen: {ae_title: RÖNTGEN}", "ASCII"),
        ("listen: {host: 'localhost:104'}", "port under port"),
        ("destinations: [{ae_title: PACS, host: localhost}]", "port"),
        ("database: mysql://node:hunter2@db/ledger", "postgresql://"),
        ("database: postgresql://node:a@hunter2@db/ledger", "%40"),
        ("database: postgresql://node:hunter2@db:port/ledger", "postgresql://"),
        ("database: hunter2", "postgresql://"),
        ("models: []", "models"),
        ("models: [{bundle: a}, {bundle: a}]", "twice"),
        ("models: [{bundle: a, select: {modalty: CR}}]", "modalty"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause) as raised:
        read(tmp_path, text)
    assert "node.yaml" in str(raised.value)
    assert "hunter2" not in str(raised.value)
