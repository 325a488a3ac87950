import os
import shutil
import subprocess
from dataclasses import dataclass, field
from html.parser import HTMLParser

import pytest

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",  # no name or address resolves
)
ADDRESSES = ("href", "xlink:href", "src", "srcset", "data", "action", "poster")


@dataclass
class Page(HTMLParser):
    """A page's tags, text and ids, and every address that it refers to."""

    tags: list = field(default_factory=list)
    text: str = ""
    ids: list = field(default_factory=list)
    addresses: list = field(default_factory=list)

    def __post_init__(self):
        super().__init__()

    @property
    def external(self):
        return [address for address in self.addresses if not address.startswith("#")]

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        for name, value in attrs:
            if name == "id":
                self.ids.append(value)
            elif name in ADDRESSES:
                self.addresses.append(value)
            elif name in ("style", "clip-path", "fill"):
                self.read_style(value)

    def handle_data(self, data):
        if self.cdata_elem == "style":
            self.read_style(data)
        else:
            self.text += data

    def read_style(self, style):
        self.addresses += [rest.split(")")[0].strip("'\"") for rest in style.split("url(")[1:]]
        self.addresses += ["@import"] * style.count("@import")


@pytest.fixture(scope="session")
def parse_page():
    """Read HTML into a Page, without a browser."""

    def parse_html(html):
        page = Page()
        page.feed(html)
        page.close()
        return page

    return parse_html


@pytest.fixture
def open_in_browser(tmp_path_factory, parse_page):
    """Open a file in headless Chromium with no network, and return the Page that the browser built from it."""
    browser = next(filter(None, map(shutil.which, BROWSERS)), None)
    if browser is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []

    def open_file(path):
        profile = f"--user-data-dir={tmp_path_factory.mktemp('browser')}"
        command = [browser, *FLAGS, *as_root, profile, "--dump-dom", path.resolve().as_uri()]
        return parse_page(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode())

    return open_file
