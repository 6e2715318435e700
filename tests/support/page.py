"""Drives the chat page in a browser. Set PACELINE_SCREENSHOTS to a folder to save screenshots."""

import os

from selenium.webdriver.common.by import By

from support.serving import eventually


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script
        self.origins = set()

    def open(self, server):
        self.origins.add(server.url)
        self.browser.get(server.url)
        self._wait_until_ready()

    def reload(self):
        self.browser.refresh()
        self._wait_until_ready()

    def _wait_until_ready(self):
        ready = "#model:not(:empty), #models option, #status:not(:empty)"
        eventually(lambda: self.find("#send").is_enabled() and self.texts(ready))

    def find(self, selector):
        """The last element that matches."""
        return eventually(lambda: self.browser.find_elements(By.CSS_SELECTOR, selector))[-1]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.run(script, selector)

    def shows(self, selector, text=""):
        """Wait until the last element that matches has a text that includes `text`."""
        return eventually(lambda: text in (found := "".join(self.texts(selector)[-1:])) and found)

    def value(self, selector):
        return self.find(selector).get_attribute("value")

    def click(self, selector):
        self.find(selector).click()

    def type(self, selector, keys):
        self.find(selector).send_keys(keys)

    def fill(self, selector, text):
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        self.run(script, self.find(selector), text)

    def send(self, text):
        self.fill("#prompt", text)
        self.type("#prompt", "\n")

    def ask(self, text):
        self.send(text)
        self.wait()

    @property
    def is_running(self):
        return self.find("#stop").is_displayed()

    @property
    def focus(self):
        return self.run("return document.activeElement.id")

    def wait(self):
        eventually(lambda: not self.is_running)

    def emulate(self, *, width=1100, scheme="light"):
        metrics = {"width": width, "height": 760, "deviceScaleFactor": 1, "mobile": width < 500}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def screenshot(self, name):
        if folder := os.environ.get("PACELINE_SCREENSHOTS"):
            self.browser.save_screenshot(f"{folder}/{name}.png")
