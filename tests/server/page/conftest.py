import os
import shutil

import pytest
from selenium import webdriver

from support.page import Page

QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync")


@pytest.fixture(scope="package")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver, "These tests need chromium and chromedriver on the PATH."
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("--headless", "--disable-gpu", "--no-first-run", "--window-size=1100,760", *QUIET):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A new tab. Afterwards its storage is cleared, and a script error fails the test."""
    first = browser.current_window_handle
    browser.switch_to.new_window("tab")
    yield (page := Page(browser))
    for handle in set(browser.window_handles) - {first}:
        browser.switch_to.window(handle)
        browser.close()
    browser.switch_to.window(first)
    for origin in page.origins:
        browser.execute_cdp_cmd(
            "Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "all"}
        )
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []
