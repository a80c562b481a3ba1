"""The page, used in a real browser as a reader would use it."""

import json
import os
import re
import shutil
import subprocess

import pytest
from conftest import ROOT
from test_rehearsal import toy_bank

from backstage import explorer, rehearsal
from backstage.rehearsal import Setting, Training

PAGE = ROOT / "docs" / "explorer.html"
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


class Browser:
    """One tab of Chromium, driven through the DevTools protocol on a pair of pipes."""

    def __init__(self, profile):
        flags = ["--headless", *QUIET.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # As root, it does not start otherwise.
        start = 'exec chromium --remote-debugging-pipe "$@" 3<&0 4>&1 >/dev/null 2>&1'
        self.process = subprocess.Popen(["sh", "-c", start, "sh", *flags], stdin=-1, stdout=-1)
        self.session = {}
        tab = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", flatten=True, **tab)
        self.send("Page.enable")
        self.send("Runtime.enable")

    def wait_for(self, wanted):
        while True:
            message = json.loads(b"".join(iter(lambda: self.process.stdout.read(1) or pytest.fail("it quit"), b"\0")))
            assert "error" not in message and message.get("method") != "Runtime.exceptionThrown", message
            if message.get("method", "reply") == wanted:
                return message.get("result")

    def send(self, method, **params):
        self.process.stdin.write(json.dumps({"id": 1, "method": method, "params": params} | self.session).encode())
        self.process.stdin.write(b"\0")
        self.process.stdin.flush()
        return self.wait_for("reply")

    def open(self, url, width=1280, height=720, forced_colours="none"):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        media = {"forced-colors": forced_colours, "prefers-color-scheme": "dark"}
        self.send("Emulation.setEmulatedMedia", features=[{"name": k, "value": v} for k, v in media.items()])
        for place in ("about:blank", url):  # Otherwise a change after the # would not load the page again.
            self.send("Page.navigate", url=place)
            while self.value("[location.href, document.readyState]") != [place, "complete"]:
                pass

    def value(self, expression):
        found = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def of(self, selector, what="innerText"):
        return self.value(f"document.querySelector({selector!r}).{what}")

    def box(self, selector):
        return self.of(selector, "getBoundingClientRect().toJSON()")

    def click(self, selector, under=None):
        """Click the middle of something, or the part of it that is in line with the middle of `under`."""
        self.of(selector, "scrollIntoView({block: 'center'})")
        across, down = self.box(under or selector), self.box(selector)
        where = {"x": across["x"] + across["width"] / 2, "y": down["y"] + down["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **where)

    def press(self, key):
        self.send("Input.dispatchKeyEvent", type="keyDown", key=key)
        return self.value("+slider.value")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs the chromium browser")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.process.communicate(timeout=60)  # It quits when its pipe is closed.


def test_the_manuals_page_was_made_from_todays_template():
    """If not, run experiments/rehearse.py page."""
    template = (ROOT / "backstage" / "explorer.html").read_text("utf-8")
    assert re.sub("(?<=const data = ).*", "DATA_GOES_HERE;", PAGE.read_text("utf-8")) == template
    assert not re.search("src=|href=|url[(]|http", template)


def test_the_first_screen_says_how_much_r_is_enough_and_how_far_to_trust_that(browser):
    browser.open(PAGE.as_uri())
    for said in ("r = 0.620, or pr/b = 0.94", "5 of 8 at r = 0.573", "a fifth away", "too shallow"):
        assert said in browser.of("#answer")
    assert "0.95, above" in browser.of("#shown") and browser.box("#outcome")["bottom"] < 720
    assert browser.of("#outcome").split("\n")[1:3] == ["r\t0.628\t0.599", "runs that survive\t90%\t8 of 8"]
    assert browser.value("document.querySelectorAll('#chart .real').length") == 8


def test_the_marks_can_be_clicked_the_keys_take_even_steps_and_the_address_keeps_the_setting(browser):
    browser.open(PAGE.as_uri())
    browser.click("#ratio", under="#marks circle:nth-of-type(5)")
    assert "0 of 5" in browser.of("#outcome") and browser.value("location.hash").startswith("#ratio=0.87&")
    assert [browser.press("ArrowLeft") for _ in range(3)] + [browser.press("ArrowRight")] == [0.85, 0.8, 0.75, 0.8]
    browser.click("#ratio", under="#marks .cliff")
    assert "0.94, at the foretold cliff" in browser.of("#shown")

    browser.click("[value=refute]")
    assert "0.94" not in browser.of("#foretold") and browser.of("#seen") == "3 of 3 survived at r = 0.320."
    browser.click("#jumps button")
    shown = browser.of("body")
    browser.open(browser.value("location.href"))
    assert browser.of("body") == shown and "at the foretold cliff" in shown
    browser.open(PAGE.as_uri() + "#ratio=nan&reward=%3Cb%3E&gamma=7")
    assert "0.95, above" in browser.of("#shown")


def test_the_p_line_stops_where_attempts_die_out(browser):
    ends = []
    for ratio in (0.4, 1.25):
        browser.open(f"{PAGE.as_uri()}#ratio={ratio}")
        ends.append(browser.box("#chart .p")["width"] / browser.box("#chart .honest")["width"])
    assert 0 < ends[0] < 0.5 and ends[1] == pytest.approx(1, abs=0.01)


def test_a_phone_shows_the_chart_the_slider_and_the_result_together_even_in_forced_colours(browser):
    browser.open(PAGE.as_uri(), width=360, height=640, forced_colours="active")
    assert browser.box("#outcome")["bottom"] - browser.box("#chart")["top"] < 560
    assert browser.value("document.documentElement.scrollWidth") <= 360

    def style(selector, part):
        return browser.value(f"getComputedStyle(document.querySelector('{selector}')).{part}")

    assert style("#chart text", "fill") == style("#chart .axes", "stroke") == style("h1", "color")
    assert style("h1", "color") == "rgb(255, 255, 255)"


@pytest.mark.parametrize("x, said", [(0, "the cliff is at"), (-30, "no r on this slider"), (30, "there is no cliff")])
def test_a_users_own_page_draws_every_setting_and_keeps_names_as_text(browser, tmp_path, monkeypatch, x, said):
    monkeypatch.setattr(rehearsal, "RUNS", 1)
    monkeypatch.setattr(rehearsal, "GAMMAS", (0,))
    monkeypatch.setattr(explorer, "STOPS", 6)
    bank, asked, how = toy_bank(x=x), [Setting(0.33, "refute", gamma=1e-5)], Training(steps=7, lr=0.2)
    title = "</script><script>document.title = 'ran'</script> DATA_GOES_HERE & é"
    data = explorer.explore(bank, asked, how, rehearsal.foretell(bank, asked, how)["cliff"])
    (tmp_path / "page.html").write_text(explorer.page(data, title, caveat=title), "utf-8")
    browser.open((tmp_path / "page.html").as_uri())
    assert browser.of("#model") == title and said in browser.of("#foretold") and "real run" not in browser.of("form")
    assert "You asked for: 0.33" in browser.of("#jumps")
    every = "variant().cells.map(cell => (choose(cell.ratio), document.querySelector('main').innerHTML)).join()"
    assert not re.search("NaN|undefined|null", browser.value(every))
