"""The page that `meshdog report --html` writes, in headless Chromium."""

from harness.live_views import chromium
from harness.reports import HOSTILE, made_up

from watchdog.cli.html_report import render

BACKGROUNDS = {"light": "rgb(243, 244, 246)", "dark": "rgb(15, 19, 24)"}
OVERFLOW = "return document.documentElement.scrollWidth - document.documentElement.clientWidth"


def test_the_page_loads_nothing_and_fits_a_phone_at_4_ranks_and_at_16384(folder):
    name = HOSTILE + "W" * 100
    with chromium() as browser:
        for size, more in ((4, {}), (16384, {"attempts": 300, "odd_ranks": 200})):
            page = folder / f"{size}.html"
            page.write_text(render(*made_up(size, text=name, **more)), encoding="utf-8")
            assert page.stat().st_size < 1_000_000
            browser.session.get(page.as_uri())
            for width, scheme in ((1200, "light"), (360, "dark")):
                browser.emulate(width, scheme=scheme)
                assert browser.run("return getComputedStyle(document.body).backgroundColor") == BACKGROUNDS[scheme]
                assert browser.run(OVERFLOW) == 0
            assert browser.texts("h1")[0].startswith("</title></style></pre><script>alert(1)</script><img src=x")
            assert browser.run("return document.querySelectorAll('script, img').length") == 0
            assert any(f"rank {size - 1}, pid" in text for text in browser.texts("pre"))
            browser.session.find_element("css selector", "#cause a").click()
            assert browser.texts(".incident:target h3") == ["hang"]
            assert (browser.requests(), browser.console_messages()) == ([], [])
