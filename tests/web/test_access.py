import io
import logging
import ssl
import time

import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from monai_conformal.cli import main
from monai_conformal.errors import InputError
from monai_conformal.node.config import read_config
from monai_conformal.node.store.schema import login_attempts, sessions
from monai_conformal.web import lists, monitoring, review
from monai_conformal.web import study as study_pages
from monai_conformal.web.server import dashboard
from monai_conformal.web.users import Users, add_user, remove_user
from tests.web.rig import CLEAR, PASSWORD, running_rig, study

ROUTES = [
    (method, route.path.format(study=1, report=1, index=0))
    for part in (lists, study_pages, review, monitoring)
    for route in part.routes.routes
    for method in route.methods
]


def test_every_route_needs_a_login_and_every_form_its_token(rig):
    rig.score(study(CLEAR))
    stranger, jane = rig.client(), rig.client("jane")
    assert stranger.get("/healthz").text == "ok\n"
    assert [stranger.get(path).status_code for path in ("/metrics", "/docs", "/openapi.json")] == [401, 404, 404]
    theirs, hers = stranger.csrf("/login"), jane.csrf()
    for method, path in [*ROUTES, ("POST", "/logout")]:
        refused = stranger.request(method, path, data={"csrf": theirs})
        assert refused.status_code == (303 if method == "GET" else 401), path
        if method == "GET":
            answer = jane.get(path)
            assert (answer.status_code, answer.headers["cache-control"]) == (200, "no-store"), path
            assert answer.headers["content-security-policy"].startswith("default-src 'none'")
            continue
        for token, site in (("", "same-origin"), (theirs, "same-origin"), ("é", "same-origin"), (hers, "same-site")):
            assert jane.post(path, data={"csrf": token}, headers={"Sec-Fetch-Site": site}).status_code == 403, path
    assert stranger.post("/login", data={"login": "jane", "password": PASSWORD}).status_code == 403
    assert stranger.post("/login", data={"csrf": theirs, "login": "x" * 5000}).status_code == 413
    assert jane.post("/studies", content=iter([b"x" * 2**18] * 3)).status_code == 413
    assert jane.post("/studies", content=b"sought=%ff").status_code == 400
    for path in (
        "/studies/2",
        f"/studies/{2**70}",
        "/reports/2/picture.png",
        "/?only=x",
        "/?days=0",
        "/coverage?model=x",
    ):
        assert jane.get(path).status_code == 404, path


def test_health_fails_with_the_ledger(rig, monkeypatch):
    def unreachable(*_):
        raise OperationalError("", None, OSError())

    monkeypatch.setattr("monai_conformal.node.store.dashboard.DashboardQueries.newest_report", unreachable)
    assert rig.client().get("/healthz").status_code == 503


def test_guessing_is_stopped_for_every_process_until_time_has_passed(rig):
    client = rig.client()
    assert [client.log_in("Guest", "wrong").status_code for _ in range(6)] == [401] * 5 + [429]
    with dashboard(rig.config, rig.config.web, rig.ledger) as other:
        client.base_url = other
        assert client.log_in("guest").status_code == 429
        rig.execute(login_attempts.update().values(time=time.time() - 16 * 60))
        before = client.cookies["conformal"]
        assert client.log_in(" GUEST ").status_code == 303
    client.base_url = rig.address
    assert client.get("/").status_code == 200
    assert client.cookies["conformal"] not in (before, *rig.execute(select(sessions))[0])


def test_a_session_ends(tmp_path, scorers):
    file = tmp_path / "users.yaml"
    add_user(file, PASSWORD, login="sam")
    with running_rig(tmp_path, scorers, file) as rig:
        for end in (
            lambda _: rig.execute(sessions.update().values(seen=time.time() - 31 * 60)),
            lambda _: rig.execute(sessions.update().values(began=time.time() - 13 * 3600)),
            lambda client: client.post("/logout", data={"csrf": client.csrf()}),
            lambda _: add_user(file, PASSWORD, login="sam"),
            lambda _: remove_user(file, "sam"),
        ):
            client = rig.client("sam")
            assert client.get("/queue").status_code == 200
            end(client)
            assert client.get("/queue").headers["location"] == "/login?next=/queue"


def test_the_token_reads_metrics_only_and_no_patient_is_in_them_or_the_log(tmp_path, scorers, users, caplog):
    (tmp_path / "token").write_text("s3cret\n")
    caplog.set_level(logging.INFO, "monai_conformal")
    with running_rig(tmp_path, scorers, users, web={"metrics_token": {"secret_file": tmp_path / "token"}}) as rig:
        rig.score(study(CLEAR))
        rig.raise_alarm()
        scraper, jane = rig.client(headers={"Authorization": "Bearer s3cret"}), rig.client("jane")
        text = scraper.get("/metrics").text
        assert scraper.get("/").status_code == 303
        assert scraper.get("/metrics", headers={"Authorization": "Bearer other"}).status_code == 401
        for sought in ("1.2.840.1", " ACC1 ", "1"):
            assert "Study 1" in jane.get(jane.form("/studies", "/studies")(sought=sought).headers["location"]).text
        for path in ("/studies/1", "/studies/1.2.840.1", "/PATIENT-1", "/studies?ACC1"):
            jane.get(path)
        scraper.log_in("PATIENT-1")
    values = {one.name: one.value for family in text_string_to_metric_families(text) for one in family.samples}
    assert (values["conformal_reports_total"], values["conformal_alarms"]) == (1, 1)
    assert 'conformal_deliveries_unsent{destination="PACS",state="pending"} 2.0' in text
    assert "jane GET /studies/1 200" in caplog.text
    assert not any(secret in text + caplog.text for secret in ("1.2.840", "PATIENT", "ACC1", "Case^", PASSWORD))


def test_off_loopback_needs_tls_and_with_it_the_cookie_is_secure(tmp_path, scorers, users):
    (file := tmp_path / "node.yaml").write_text("web: {users: u.yaml, host: 0.0.0.0}")
    with pytest.raises(InputError, match="in the clear"):
        read_config(file)
    file.write_text("web: {users: u.yaml, host: 0.0.0.0, behind_tls_proxy: yes}")
    assert read_config(file).web.users == tmp_path / "u.yaml"

    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "web.pem")
    with running_rig(tmp_path, scorers, users, web={"tls": {"certificate": tmp_path / "web.pem"}}) as rig:
        cookie = rig.client(verify=trust).log_in("guest").headers["set-cookie"]
        assert all(part in cookie for part in ("__Host-", "Secure", "HttpOnly", "SameSite"))
        taken = rig.config.web.model_copy(update={"port": int(rig.address.rpartition(":")[2])})
        with pytest.raises(InputError, match="already in use"), dashboard(rig.config, taken, rig.ledger):
            pass


def test_the_command_makes_users(tmp_path, monkeypatch, capsys):
    file = tmp_path / "users.yaml"

    def add(password, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{password}\r\n"))
        with pytest.raises(SystemExit):
            main(["user", "add", "007", "--users", str(file), *arguments])
        return capsys.readouterr().err

    assert "12 to 200" in add("short")
    assert "needs a name and an organization" in add(PASSWORD, "--role", "reviewer")
    assert "'reviewer' or 'admin'" in add(PASSWORD, "--role", "boss")
    with pytest.raises(InputError, match="user add"):
        Users(file)
    assert not add("first password", "--role", "Reviewer", "--name", "Bond^J", "--organization", "no")
    assert not add(PASSWORD)
    user = Users(file).get("007")
    assert Users(file).authenticate("007", PASSWORD) == user.password
    assert (user.roles, user.organization, file.stat().st_mode & 0o777) == (("reviewer",), "no", 0o600)
    assert PASSWORD not in file.read_text()
