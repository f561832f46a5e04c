import pytest
from playwright.sync_api import sync_playwright

from monai_conformal.node.config import ModelEntry
from monai_conformal.node.work.scorer import open_scorers
from tests.needs import program
from tests.node.conftest import postgresql, postgresql_server  # noqa: F401
from tests.web import kinds
from tests.web.rig import drafting_entry, running_rig, write_users


@pytest.fixture(scope="session")
def entry(tmp_path_factory):
    return drafting_entry(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def scorers(entry):
    return open_scorers([ModelEntry(**entry)])


@pytest.fixture(scope="session")
def users(tmp_path_factory):
    return write_users(tmp_path_factory.mktemp("users") / "users.yaml")


@pytest.fixture
def rig(tmp_path, scorers, users):
    with running_rig(tmp_path, scorers, users) as rig:
        yield rig


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-background-networking"])


@pytest.fixture(scope="session", params=kinds.KINDS)
def any_model(request, tmp_path_factory):
    if request.param == "classifier":
        entry, inputs = kinds.classifier(request.getfixturevalue("entry"))
    else:
        entry, inputs = getattr(kinds, request.param)(tmp_path_factory.mktemp(request.param))
    return request.param, entry, inputs, open_scorers([ModelEntry(**entry)])


@pytest.fixture
def any_rig(tmp_path, users, any_model):
    kind, entry, inputs, scorers = any_model
    with running_rig(tmp_path, scorers, users, models=[entry]) as rig:
        yield kinds.AnyRig(**vars(rig), kind=kind, inputs=inputs)
