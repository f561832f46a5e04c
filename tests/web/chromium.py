"""A page of the dashboard in headless Chromium."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.web.rig import PASSWORD

expect.set_options(timeout=60_000)


@contextmanager
def logged_in(browser, address, login="jane", password=PASSWORD):
    """Fails if a page asks for anything from elsewhere, breaks its own content policy, or a script fails."""
    page, asked, complaints = browser.new_page(), [], []
    page.set_default_timeout(60_000)
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(f"Uncaught: {error}"))
    page.goto(address)
    page.get_by_label("Login").fill(login)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    yield page
    page.close()
    assert all(url.startswith(f"{address}/") for url in asked)
    assert [text for text in complaints if "Content Security Policy" in text or "Uncaught" in text] == []
